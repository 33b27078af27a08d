#pragma once

#include "placement/plan.h"
#include "placement/policy/knobs.h"

namespace spillway {

// Searches the simulator for the fastest placement that fits: homes, update paths, retention, prefetch, recomputation,
// activation offload and the micro-batch together. The same problem always gives the same answer. It uses a disk
// only if nothing fits without.
class AutoPolicy final : public PlacementPolicy {
 public:
  explicit AutoPolicy(const FixedChoices& fixed = {}) : fixed_(fixed) {}
  Placement choose(const PlacementProblem& problem) const override;

  // If so, choose() succeeds. This takes a small part of its time.
  bool surely_fits(const PlacementProblem& problem) const;

  // The room on a disk with which choose() surely succeeds: 0 if it needs none, and nothing if no disk would help.
  std::optional<int64_t> enough_disk(const PlacementProblem& problem) const;

  // What choose() refuses with, for a pipeline's stages together. They have the same machine and budget.
  std::string why_not(std::span<const PlacementProblem> stages) const;

  // The footprint with the least device memory that the host budget allows. With that device budget, choose() succeeds.
  // If no placement suits the host budget, it is the one that comes nearest.
  Footprint least_footprint(const PlacementProblem& problem) const;

 private:
  Knobs choose_with_disk(const PlacementProblem& problem) const;

  FixedChoices fixed_;
};

}  // namespace spillway
