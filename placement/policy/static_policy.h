#pragma once

#include <string>

#include "placement/plan.h"

namespace spillway {

// Each holds to within one chunk.
struct Fractions {
  double shard_param = 0;    // Of the offloaded or sharded weights' bytes, those that leave the device after each use.
  double offload_optim = 0;  // Of the optimizer's bytes, those that live on the host and are updated by the CPU.
  double offload_param = 0;  // Of the weights' bytes, those whose home is the host.
  double offload_disk = 0;   // Of the bytes that those two offload, those whose home is the disk instead.

  std::string flags() const;
};

// Places by the user's fractions. The last layers go to the host first: their gradients are ready first, and the next
// forward pass needs them last. Where the micro-batch or the recomputation is left open, it takes the fastest that
// fits.
class StaticPolicy final : public PlacementPolicy {
 public:
  StaticPolicy(const Fractions& fractions, const FixedChoices& fixed);
  Placement choose(const PlacementProblem& problem) const override;

  // What choose() refuses with, for a pipeline's stages together. They have the same machine and budget.
  std::string why_not(std::span<const PlacementProblem> stages) const;

  // Nothing, where choose() would refuse.
  std::optional<Placement> fastest_that_fits(const PlacementProblem& problem) const;

  Placement place(const Workload& workload, int micro_batch, double recompute) const;

 private:
  Placement leanest(const Workload& workload) const;
  Footprint least_footprint(std::span<const PlacementProblem> stages) const;
  std::string remedy(std::span<const PlacementProblem> stages) const;

  Fractions fractions_;
  FixedChoices fixed_;
};

}  // namespace spillway
