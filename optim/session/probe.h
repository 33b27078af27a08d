#pragma once

#include "optim/update/update.h"
#include "placement/cost/machine.h"
#include "runtime/kernels/backend.h"
#include "runtime/ranks/world.h"

namespace spillway {

// The most that a process holds while it probes a GPU, on either side. Without a GPU it is a tenth.
constexpr int64_t kProbeBytes = int64_t{3} << 30;

// Measures what the cost model needs, in about three seconds. All ranks measure at once, so each finds its share of
// what they have in common.
Rates probe_rates(Backend& backend, World& world);

// Parameters a second of the CPU's update alone, over `elements` parameters: the median of `repeats` passes.
double cpu_update_rate(const StateFormat& format, VectorUnit unit, int64_t elements, int repeats,
                       UpdatePart part = UpdatePart::kWhole);

}  // namespace spillway
