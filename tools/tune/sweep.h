#pragma once

#include "placement/plan.h"
#include "placement/policy/static_policy.h"

namespace spillway {

// A placement that fits, with what the simulator says of it.
struct Candidate {
  std::optional<Fractions> fractions;  // None: the automatic policy's choice.
  Placement placement;
  Footprint footprint;
  double predicted_seconds = 0;
  std::optional<double> measured_seconds;
};

Candidate simulate_candidate(const PlacementProblem& problem, Placement placement, std::optional<Fractions> fractions);

// Fractions that the user gave, and the sweep leaves as they are.
struct HeldFractions {
  std::optional<double> shard_param;
  std::optional<double> offload_optim;
  std::optional<double> offload_param;
  double offload_disk = 0;  // Never swept.
};

struct Sweep {
  std::vector<Candidate> ranked;  // The fastest first. Of settings that come to the same plan, only one.
  int tried = 0;
  int fitted = 0;
};

// Tries a coarse grid of the three fractions, and then walks from its best points in ever shorter steps, down to a
// hundredth. The same problem always gives the same answer.
Sweep sweep_fractions(const PlacementProblem& problem, const FixedChoices& fixed, const HeldFractions& held = {});

// A static candidate with another --shard-param-frac, and all else as it is. It may not fit.
Candidate with_shard_fraction(const PlacementProblem& problem, const FixedChoices& fixed, const Candidate& candidate,
                              double shard);

// The same from 0 to 1 in eighths. Empty where that fraction has no effect.
std::vector<Candidate> shard_series(const PlacementProblem& problem, const FixedChoices& fixed,
                                    const Candidate& candidate);

}  // namespace spillway
