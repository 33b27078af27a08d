#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/kernels/abilities.h"
#include "runtime/schedule/program.h"

namespace spillway {

// Bytes a second of direct I/O. Until a disk is measured, it is taken for a modest one.
struct DiskRates {
  double read_bytes = 1e9;
  double write_bytes = 1e9;
  double duplex_share = 0.5;  // What each direction keeps of its rate while both are in use.
};

// What a machine does in a second.
struct Rates {
  double product_flops = 0;  // In 16 bits.
  double fp32_product_flops = 0;
  double fp8_speedup = 1240.0 / 700;  // Of products, over 16 bits. The reference machine's, until it is measured.
  double attention_flops = 0;         // Of long causal rows, counting only the keys that are seen.
  double device_bytes = 0;
  double launch_seconds = 0;  // Added to each task.

  double upload_bytes = 0;
  double download_bytes = 0;
  double duplex_bytes = 0;  // Each way, with both in use.

  double host_update_bytes = 0;    // Read plus written by the CPU's update.
  double host_coded_elements = 0;  // The CPU's update with int8 moments.

  // With the CPU's update and both directions of the link all at once. They share the host's memory.
  double contended_update_bytes = 0;
  double contended_duplex_bytes = 0;

  // What a rank sends in a collective. These are data-sheet figures (NVLink, and 400 Gb/s a GPU), and never measured.
  double near_rank_bytes = 300e9;
  double far_rank_bytes = 40e9;
  int ranks_a_machine = 8;

  DiskRates disk;

  // Of the CPU's update, if it stores only the weights. It is 1 where the cores bound it, and not the memory.
  double weights_only_speedup = 1;
};

// Bytes a second over one link.
struct LinkRates {
  double alone = 0;
  double duplex = 0;     // While the opposite link is in use.
  double contended = 0;  // And the CPU's update runs too.
};

LinkRates rates_of(const Link& link, const Rates& rates);

// What a rank holds in order to talk to the others: NCCL's code and buffers.
struct RankReserve {
  int64_t device = 0;
  int64_t host = 0;
};

// All that a plan needs to know of a machine, so that it can be made on another.
struct Machine {
  std::string name;
  bool has_gpu = false;
  int64_t device_bytes = 0;  // What a run may use.
  int64_t host_bytes = 0;
  Rates rates;
  std::optional<Abilities> found_abilities;       // Where the device itself was asked.
  bool estimated = false;                         // From a data sheet, and never measured.
  bool probed = false;                            // The rates were measured on the machine that runs this.
  bool shares_memory = false;                     // The GPU has no memory but the host's.
  std::optional<RankReserve> found_rank_reserve;  // Where the ranks are connected.

  bool has_one_memory() const { return !has_gpu || shares_memory; }
  int64_t disk_bytes = 0;  // Free where state may be put. 0 if no disk is known.

  Abilities abilities() const { return found_abilities.value_or(has_gpu ? abilities_by_name(name) : Abilities{}); }
};

// One H100 80GB SXM on PCIe 5 with 16 Xeon cores and 126 GiB, as measured.
Machine reference_machine();

// Rough rates for the CPU backend, where they only order the copies.
Machine cpu_machine(int cpus, int64_t memory_bytes);

// Hard limits for a rank. Each includes a reserve for what lies outside the arena and the pool.
struct Budget {
  int64_t device = INT64_MAX;
  int64_t host = INT64_MAX;
  int64_t together = INT64_MAX;  // Where both come out of one memory.
  int64_t disk = 0;
};

// The CUDA context, cuBLASLt's and cuDNN's code and workspace, and the GPU's page tables for the pinned pool.
int64_t device_reserve(const Machine& machine, int64_t pinned_bytes);

// The program, its libraries and its heap.
int64_t host_reserve(const Machine& machine);

// How long the task takes with the machine to itself.
double seconds_for(const Task& task, const Rates& rates, DType type);

}  // namespace spillway
