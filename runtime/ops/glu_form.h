#pragma once

#include <optional>

#include "runtime/graph/op.h"
#include "runtime/kernels/gating.h"

namespace spillway::ops {

// The gating of an op that glu() or slot_glu() made, or of its derivative, for an op that does its work on the side.
std::optional<Gating> gating_of(const Op& op);

}  // namespace spillway::ops
