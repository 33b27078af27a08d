#pragma once

#include <optional>

#include "runtime/graph/graph.h"
#include "runtime/kernels/gating.h"

namespace spillway::ops {

// An op that dispatch() or weighted_glu() made, or that of a derivative which is like them, for an op that does its
// work on the side.
struct SlotForm {
  std::optional<Gating> gating;  // None for a dispatch.
  ValueId sources = kNoValue;    // See Routes.
};

std::optional<SlotForm> slot_form_of(const Op& op);

}  // namespace spillway::ops
