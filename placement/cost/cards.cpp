#include "placement/cost/cards.h"

#include <array>

#include "runtime/base/units.h"

namespace spillway {
namespace {

// Peak figures, which no program reaches.
struct DataSheet {
  const char* flag;
  const char* name;
  int64_t usable_mib;     // Somewhat less than the card has: the driver and error correction take their part.
  double product_tflops;  // Dense bf16 with fp32 sums. GeForce cards do those at half of their advertised rate.
  double fp32_tflops;
  double memory_gbps;
  double pcie_gbps;    // Each way.
  double nvlink_gbps;  // Each way, or 0 if ranks talk over PCIe.
  // The share of its peak that its products reach in others' benchmarks, over that of the H100 there. GeForce cards
  // reach all of it, since power does not limit them at that half rate.
  double product_gain = 1;
};

// A GPU that comes with its host, one to a machine.
struct Superchip {
  DataSheet gpu;
  int64_t host_gib;  // What a run may use, or 0 if the GPU's memory is the host's.
  double network_gbps;
};

constexpr DataSheet kReference = {kReferenceMachineName, "", 0, 989, 67, 3350, 64, 450};

constexpr std::array<DataSheet, 8> kCards = {{
    {"a100", "NVIDIA A100 80GB SXM", 81000, 312, 19.5, 2039, 32, 300, 1.08},
    {"h200", "NVIDIA H200", 143000, 989, 67, 4800, 64, 450},
    {"b200", "NVIDIA B200", 182000, 2250, 75, 7700, 64, 900},
    {"l40s", "NVIDIA L40S", 45400, 362, 91.6, 864, 32, 0},
    {"rtx3090", "NVIDIA GeForce RTX 3090", 24000, 71, 35.6, 936, 32, 0, 1.35},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 24000, 165, 82.6, 1008, 32, 0, 1.35},
    {"rtx5090", "NVIDIA GeForce RTX 5090", 32000, 209.5, 104.8, 1792, 64, 0, 1.35},
    {"rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell", 97000, 503.8, 125, 1792, 64, 0},
}};

constexpr std::array<Superchip, 2> kSuperchips = {{
    {{"gh200", "NVIDIA GH200 480GB", 96000, 989, 67, 4000, 450, 450}, 440, 50},
    {{"spark", "NVIDIA GB10", 114000, 125, 31, 273, 64, 0}, 0, 25},
}};

// Each rate is the share of its peak that the reference card was measured to reach.
Machine estimate(const DataSheet& card) {
  Machine machine = reference_machine();
  machine.name = card.name;
  machine.estimated = true;
  machine.device_bytes = card.usable_mib * kMiB;
  const auto scale = [&](double DataSheet::*peak, std::initializer_list<double Rates::*> rates) {
    for (const auto rate : rates) machine.rates.*rate *= card.*peak / kReference.*peak;
  };
  scale(&DataSheet::product_tflops, {&Rates::product_flops, &Rates::attention_flops});
  scale(&DataSheet::product_gain, {&Rates::product_flops, &Rates::attention_flops});
  scale(&DataSheet::fp32_tflops, {&Rates::fp32_product_flops});
  scale(&DataSheet::memory_gbps, {&Rates::device_bytes});
  scale(&DataSheet::pcie_gbps, {&Rates::upload_bytes, &Rates::download_bytes, &Rates::duplex_bytes,
                                &Rates::contended_duplex_bytes, &Rates::far_rank_bytes});
  scale(&DataSheet::nvlink_gbps, {&Rates::near_rank_bytes});
  if (card.nvlink_gbps == 0) machine.rates.near_rank_bytes = machine.rates.far_rank_bytes = machine.rates.duplex_bytes;
  return machine;
}

Machine estimate(const Superchip& chip) {
  Machine machine = estimate(chip.gpu);
  machine.shares_memory = chip.host_gib == 0;
  machine.host_bytes = machine.shares_memory ? machine.device_bytes : chip.host_gib * kGiB;
  machine.rates.ranks_a_machine = 1;
  machine.rates.far_rank_bytes = 0.8e9 * chip.network_gbps;
  return machine;
}

}  // namespace

std::optional<Machine> machine_named(std::string_view name) {
  if (name == kReference.flag) return reference_machine();
  for (const DataSheet& card : kCards) {
    if (name == card.flag) return estimate(card);
  }
  for (const Superchip& chip : kSuperchips) {
    if (name == chip.gpu.flag) return estimate(chip);
  }
  return std::nullopt;
}

std::string machine_names() {
  std::string names = kReference.flag;
  for (const DataSheet& card : kCards) names.append(", ").append(card.flag);
  for (const Superchip& chip : kSuperchips) names.append(", ").append(chip.gpu.flag);
  return names;
}

}  // namespace spillway
