#pragma once

// Sums of values that have a row a slot. Under expert parallelism a rank may hold more slots than its own tokens would
// fill, so the ops for tokens would miss some.

#include "runtime/ops/experts.h"

namespace spillway::ops {

// factor * x, for an x that has the slots of `held`.
ValueId scale_slots(Graph& graph, const HeldSlots& held, ValueId x, float factor);

// Adds `term` to `sum` in place, so nothing else may read that. `dropped_at` must be its own.
ValueId add_to_slots(Graph& graph, const HeldSlots& held, ValueId sum, ValueId term, Recompute dropped_at);

// The slots for a second reader. Call it before the first is added, so that their gradients are summed here.
ValueId share_slots(Graph& graph, const HeldSlots& held);

}  // namespace spillway::ops
