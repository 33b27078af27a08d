#pragma once

#include <optional>

#include "placement/policy/choices.h"
#include "placement/policy/knobs.h"

namespace spillway {

// The fastest knobs that a search of the simulator finds within the budgets, if it finds any. It is repeatable.
std::optional<Knobs> search_knobs(const PlacementProblem& problem, const FixedChoices& fixed);

}  // namespace spillway
