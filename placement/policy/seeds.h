#pragma once

#include <vector>

#include "placement/policy/choices.h"
#include "placement/policy/solver.h"

namespace spillway {

// Where the search may start with micro-batches of that size. They differ by more than any one of its moves.
std::vector<Knobs> seed_knobs(const PlacementProblem& problem, const FixedChoices& fixed, const Solver& solver,
                              int size);

}  // namespace spillway
