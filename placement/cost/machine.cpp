#include "placement/cost/machine.h"

#include <algorithm>

#include "placement/step/step_ops.h"
#include "runtime/base/units.h"

namespace spillway {

LinkRates rates_of(const Link& link, const Rates& rates) {
  if (link.from == Space::kDisk || link.to == Space::kDisk) {
    const double alone = link.from == Space::kDisk ? rates.disk.read_bytes : rates.disk.write_bytes;
    return {alone, alone * rates.disk.duplex_share, alone * rates.disk.duplex_share};
  }
  return {link.to == Space::kDevice ? rates.upload_bytes : rates.download_bytes, rates.duplex_bytes,
          rates.contended_duplex_bytes};
}

Machine reference_machine() {
  return {.name = "NVIDIA H100 80GB HBM3",
          .has_gpu = true,
          .device_bytes = 81000 * kMiB,
          .host_bytes = 120 * kGiB,
          .rates = {.product_flops = 700e12,
                    .fp32_product_flops = 50e12,
                    .attention_flops = 530e12,
                    .device_bytes = 2.7e12,
                    .launch_seconds = 4e-6,
                    .upload_bytes = 43e9,
                    .download_bytes = 50e9,
                    .duplex_bytes = 27.5e9,
                    .host_update_bytes = 115e9,
                    .host_coded_elements = 6e9,
                    .contended_update_bytes = 87e9,
                    .contended_duplex_bytes = 20e9,
                    .weights_only_speedup = 1.3}};
}

Machine cpu_machine(int cpus, int64_t memory_bytes) {
  const double memory = std::min(8e9 * cpus, 60e9);
  return {.name = "CPU",
          .device_bytes = memory_bytes,
          .host_bytes = memory_bytes,
          .rates = {.product_flops = 40e9 * cpus,
                    .fp32_product_flops = 50e9 * cpus,
                    .fp8_speedup = 1,
                    .attention_flops = 10e9 * cpus,
                    .device_bytes = memory / 4,
                    .launch_seconds = 5e-6,
                    .upload_bytes = 6e9,
                    .download_bytes = 6e9,
                    .duplex_bytes = 5e9,
                    .host_update_bytes = memory,
                    .host_coded_elements = 0.4e9 * cpus,
                    .contended_update_bytes = memory / 2,
                    .contended_duplex_bytes = 4e9}};
}

int64_t device_reserve(const Machine& machine, int64_t pinned_bytes) {
  return machine.has_gpu ? 1024 * kMiB + pinned_bytes / 512 : 0;
}

int64_t host_reserve(const Machine& machine) { return machine.has_gpu ? 720 * kMiB : 384 * kMiB; }

double seconds_for(const Task& task, const Rates& rates, DType type) {
  const Cost& cost = task.cost;
  if (task.site == Space::kHost) {
    constexpr double kWakeUpSeconds = 50e-6;
    const auto* update = dynamic_cast<const UpdateOp*>(task.op);
    const double speedup = update != nullptr && update->part() == UpdatePart::kWeights ? rates.weights_only_speedup : 1;
    return kWakeUpSeconds +
           std::max(cost.bytes / rates.host_update_bytes / speedup, cost.coded_elements / rates.host_coded_elements);
  }
  const bool fp32 = type == DType::kFp32;
  // fp32 has no fused attention, and the plain one reaches about half the rate of a product.
  const double attention_rate =
      fp32 ? std::min(rates.attention_flops, rates.fp32_product_flops / 2) : rates.attention_flops;
  const double product_rate =
      cost.in_fp8 ? rates.product_flops * rates.fp8_speedup : (fp32 ? rates.fp32_product_flops : rates.product_flops);
  return rates.launch_seconds * (1 + cost.more_launches) + cost.product_flops / product_rate +
         cost.attention_flops * cost.attention_slowdown / attention_rate + cost.bytes / rates.device_bytes +
         cost.sent_bytes / (cost.reach > rates.ranks_a_machine ? rates.far_rank_bytes : rates.near_rank_bytes);
}

}  // namespace spillway
