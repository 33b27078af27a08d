#pragma once

#include "optim/update.h"
#include "placement/machine.h"
#include "runtime/backend.h"

namespace spillway {

// Measures what the cost model needs, in about three seconds and 2 GiB on each side (a tenth of that without a GPU).
Rates probe_rates(Backend& backend);

// Parameters a second of the CPU's update alone, over `elements` parameters: the median of `repeats` passes.
double cpu_update_rate(const StateFormat& format, VectorUnit unit, int64_t elements, int repeats);

}  // namespace spillway
