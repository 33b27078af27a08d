#pragma once

#include "optim/include/spillway/spillway.h"
#include "placement/plan.h"

namespace spillway {

// The plan for a user's policy. Refuses an answer that is malformed or does not fit.
Plan plan_with(const std::function<MemoryChoice(const MemoryProblem&)>& policy, const PlacementProblem& problem);

}  // namespace spillway
