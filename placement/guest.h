#pragma once

#include <optional>

#include "placement/plan.h"

namespace spillway {

// A schedule for `guest` that runs between the sections of `host`, in the memory that lies idle then, or nothing if it
// does not fit. The programs must start with the same weights, gradients and state. With `keeps_gradients` it leaves
// alone all gradients that the host holds between sections, and may read those. It may overwrite carried state.
std::optional<Schedule> schedule_as_guest(const PlacementProblem& problem, const Plan& host, Program guest,
                                          bool keeps_gradients);

}  // namespace spillway
