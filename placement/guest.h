#pragma once

#include <optional>

#include "placement/plan.h"

namespace spillway {

// A schedule for `guest` that runs between two steps of `host`, in the memory that lies idle then, or nothing if it
// does not fit. The programs must start with the same weights, gradients and state. With `keeps_gradients` it may read
// those that wait for the update, and leaves them alone. It may overwrite carried state.
std::optional<Schedule> schedule_as_guest(const PlacementProblem& problem, const Plan& host, Program guest,
                                          bool keeps_gradients);

}  // namespace spillway
