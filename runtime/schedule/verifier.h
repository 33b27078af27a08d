#pragma once

#include "runtime/schedule/schedule.h"

namespace spillway {

// Proves a schedule right without running it, from its instructions alone: every range lies within its space and every
// space within its limit; each task runs once; events are recorded before they are waited on; accesses that overlap are
// ordered; each read finds the version that the program means; and whatever must last is at home when a step ends.
// It follows a first step, two steps that finish an update, an update alone, and one more first step.
// Throws Error, naming the instruction.
void verify(const Schedule& schedule, int64_t device_limit = INT64_MAX, int64_t host_limit = INT64_MAX);

}  // namespace spillway
