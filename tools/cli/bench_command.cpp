#include "optim/session/probe.h"
#include "runtime/host/host.h"
#include "runtime/host/parallel.h"
#include "tools/bench/checkpoint_rates.h"
#include "tools/bench/delta_rates.h"
#include "tools/bench/expert_rates.h"
#include "tools/bench/kernel_rates.h"
#include "tools/bench/product_rates.h"
#include "tools/cli/commands.h"
#include "tools/cli/flags.h"

namespace spillway {
namespace {

enum class Part : uint8_t { kCpuUpdate, kKernels, kProducts, kExperts, kDeltaNet };

void bench_cpu_update(int64_t parameters, int threads) {
  const ThreadLimit limit(threads);
  fmt::print("CPU AdamW over {} parameters on {} threads, median of 7 passes\n", parameters, threads);
  const auto row = [&](std::string_view state, const StateFormat& format, VectorUnit unit,
                       UpdatePart part = UpdatePart::kWhole) {
    fmt::print("  {:<36}{:<10}{:6.2f} G parameters/s\n", state, name_of(unit),
               cpu_update_rate(format, unit, parameters, 7, part) / 1e9);
  };
  for (const VectorUnit unit : vector_units()) {
    if (unit == widest_vector_unit() || unit != VectorUnit::kPortable)
      row("bf16, fp32 master and moments", {DType::kBf16, DType::kBf16}, unit);
  }
  row("  storing only the weights", {DType::kBf16, DType::kBf16}, widest_vector_unit(), UpdatePart::kWeights);
  row("  storing only the moments", {DType::kBf16, DType::kBf16}, widest_vector_unit(), UpdatePart::kMoments);
  row("fp16, fp32 master and moments", {DType::kFp16, DType::kFp16}, widest_vector_unit());
  row("fp32", {}, widest_vector_unit());
  row("bf16, no master, int8 moments", {DType::kBf16, DType::kBf16, false, Moments::kInt8}, widest_vector_unit());
}

void bench_checkpoint(Arguments arguments, const Notify& notify) {
  Flags flags("bench checkpoint", "Measures saving and loading on the disk of --out, with random weights and data.");
  Settings options;
  flags.add(options);
  if (flags.parse(arguments)) fmt::print("{}", measure_checkpoints(options, notify));
}

}  // namespace

void bench_command(Arguments arguments, const Notify& notify) {
  if (!arguments.empty() && arguments[0] == "checkpoint") return bench_checkpoint(arguments.subspan(1), notify);
  Flags flags("bench", "Measures one part alone. tools/bench/workloads.py measures whole steps.");
  std::optional<Part> part;
  int64_t parameters = int64_t{1} << 28;
  int threads = Topology().cpus();
  flags.add(
      option::choice<Part>("part", part,
                           {{"cpu-update", Part::kCpuUpdate},
                            {"kernels", Part::kKernels},
                            {"products", Part::kProducts},
                            {"experts", Part::kExperts},
                            {"delta-net", Part::kDeltaNet}},
                           "The CPU's AdamW, the GPU's kernels at 7B shapes, its products, experts, or Gated DeltaNet; "
                           "see also `bench checkpoint --help`"));
  flags.add(
      option::integer("--parameters", parameters, 1, int64_t{1} << 36, "For cpu-update; each takes 16 bytes (2^28)"));
  flags.add(option::integer("--threads", threads, 1, 4096, "For cpu-update (all that are allowed)"));
  if (!flags.parse(arguments)) return;
  if (!part)
    refuse(
        "say what to measure: `spillway bench cpu-update`, `kernels`, `products`, `experts`, `delta-net` or "
        "`checkpoint`");
  if (*part == Part::kKernels) return fmt::print("{}", measure_kernels(*make_cuda_backend(false)));
  if (*part == Part::kProducts) return fmt::print("{}", measure_products(*make_cuda_backend(false)));
  if (*part == Part::kExperts) return fmt::print("{}", measure_experts(*make_cuda_backend(false)));
  if (*part == Part::kDeltaNet) return fmt::print("{}", measure_delta_net(*make_cuda_backend(false)));
  bench_cpu_update(parameters, threads);
}

}  // namespace spillway
