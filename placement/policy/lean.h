#pragma once

#include <map>
#include <optional>

#include "placement/plan.h"
#include "placement/policy/knobs.h"

namespace spillway {

// The placements that take the least memory, however slow they are. They lie along a few paths from "all on the device"
// to "all on the host", and each path is halved until it meets a budget.
//
// The walk to one budget never looks at the other, and fitting() takes the same walks. So with a figure of
// least_host() or least_device() as the budget, it finds that very placement again.
class LeanPlacements {
 public:
  // With `spills`, all that leaves the device and can go to the disk does, however little room that has.
  LeanPlacements(const PlacementProblem& problem, const FixedChoices& fixed, bool spills = false);

  std::optional<Knobs> fitting();

  // Whether any that was looked at misses the budgets by so little that another kind of placement might fit.
  bool came_near() const;

  // Each is the least on its side among those that keep the other budgets, if any do.
  std::optional<Footprint> least_host();
  std::optional<Footprint> least_device();

  Footprint all_on_device();
  Footprint all_on_host();

 private:
  using Side = int64_t Footprint::*;

  struct Path {
    int micro_batch = 1;
    double on_cpu = 1;
    double early_activations = 0;  // The share of them that leaves before any state does.
  };

  Knobs knobs_at(const Path& path, double position) const;
  const Footprint& footprint_of(const Knobs& knobs);
  bool keeps(Side side, const Footprint& footprint) const;

  // Towards the placement that just keeps the budget of `side`, until `visit(knobs, footprint)` returns false.
  template <class Visit>
  void walk(const Path& path, Side side, const Visit& visit);

  std::optional<Footprint> least(Side side, Side kept_side);

  const PlacementProblem& problem_;
  FixedChoices fixed_;
  bool spills_;
  std::vector<Path> paths_;
  std::map<Knobs, Footprint> seen_;
};

}  // namespace spillway
