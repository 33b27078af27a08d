#pragma once

#include "runtime/ops/stored_weights.h"

namespace spillway::ops {

// For an op that linear() made, or its input gradient, whose work another may take over: its weights, which follow its
// first two inputs. Otherwise null.
const StoredWeights* weights_of(const Op& op);

}  // namespace spillway::ops
