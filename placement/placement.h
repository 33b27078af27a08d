#pragma once

// What a policy decides, and what it decides about.

#include <optional>
#include <vector>

#include "chunks/layout/layout.h"
#include "chunks/state/state_format.h"
#include "placement/cost/machine.h"
#include "placement/step/pass.h"

namespace spillway {

struct ChunkPlacement {
  Space weights = Space::kDevice;
  Space gradients = Space::kDevice;
  bool retained = false;  // Weights from the host, or gathered from shards, stay on the device for the backward pass.
};

// Where a slice's optimizer state lives, and who updates it.
enum class UpdatePath : uint8_t {
  kResident,      // On the device.
  kCarried,       // On the host. Uploaded during the backward pass, into the memory that activations leave.
  kStreamed,      // On the host. Passes through the device while the update runs.
  kHost,          // On the host, and updated by the CPU.
  kDiskStreamed,  // On the disk, and otherwise as kStreamed.
  kDiskHost,      // On the disk. Passes through the host while the CPU updates it.
  // As kHost, but a deferred update stores only the weights at first. It works out the moments again and stores them
  // during the backward pass, when the host's memory is idle. Needs fp32 moments.
  kHostInHalves,
  // As kHost, but always under the next forward pass. That gives the CPU the whole step, where other updates are not
  // deferred.
  kHostLater,
};

constexpr Space home_of(UpdatePath path) {
  if (path == UpdatePath::kDiskStreamed || path == UpdatePath::kDiskHost) return Space::kDisk;
  return path == UpdatePath::kResident ? Space::kDevice : Space::kHost;
}

constexpr Space site_of(UpdatePath path) {
  using enum UpdatePath;
  return path == kHost || path == kDiskHost || path == kHostInHalves || path == kHostLater ? Space::kHost
                                                                                           : Space::kDevice;
}

// Of the micro-batches through the blocks. One at a time is micro-batch-major, and in a pipeline 1F1B. Several together
// is layer-major: a block's weights then come once for all of them, and all their activations are held at once.
struct Order {
  int together = 1;
};

struct Placement {
  int micro_batch = 1;  // Sequences.
  int prefetch = 0;     // The most copies that may be under way, in each direction, ahead of their use or behind it.
  std::vector<ChunkPlacement> chunks;
  std::vector<UpdatePath> slices;
  std::vector<ActivationPlan> blocks;
  Order order;
};

// A training step that can be written down for any placement.
class Workload {
 public:
  virtual ~Workload() = default;
  virtual const Graph& graph() const = 0;
  virtual const ChunkLayout& layout() const = 0;
  virtual const StateFormat& format() const = 0;
  virtual int batch() const = 0;  // This rank's sequences a step.
  virtual int64_t sequence_length() const = 0;
  virtual bool defers_update() const = 0;  // Into the next step's forward pass. Otherwise it runs during the backward.
  virtual Program program(const Placement& placement) const = 0;
  // With a pipeline's first micro-batches only, in one section. It is quicker to plan, and cannot be run.
  virtual Program abridged_program(const Placement& placement, int most_slots) const = 0;
};

struct PlacementProblem {
  const Workload& workload;
  Machine machine;
  Budget budget;
};

// A pure function of the workload, the budgets and the machine's rates. It throws Refusal if nothing fits.
class PlacementPolicy {
 public:
  virtual ~PlacementPolicy() = default;
  virtual Placement choose(const PlacementProblem& problem) const = 0;
};

// Choices that the user has taken away from a policy.
struct FixedChoices {
  std::optional<int> micro_batch;
  std::optional<Recompute> recompute;
  std::optional<int> prefetch;
  bool keep_gathered = false;  // All weights live on the device.
  std::optional<int> together;
};

}  // namespace spillway
