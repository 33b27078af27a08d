#pragma once

#include "runtime/graph/autodiff.h"

namespace spillway {

// In fp8, the weight gradient of an MLP's second product reads the transposed codes of the gating's result. The
// gating's gradient has that result at hand, so it writes them, and the weight gradient moves behind it. They are then
// neither kept nor made in a pass of their own.
void remake_gated_codes(TrainingGraph& graph);

}  // namespace spillway
