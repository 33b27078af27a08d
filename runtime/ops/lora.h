#pragma once

#include <vector>

#include "runtime/graph/graph.h"

namespace spillway::ops {

// One projection's adapter within a fused product.
struct LowRankTerm {
  ValueId up = kNoValue;  // B: the projection's width x the rank.
  int64_t column = 0;     // Where the projection starts in the product.
};

// Adds scale * down * B^T to each term's columns of `product`, in place, so nothing else may read `product`. `down`
// holds each term's x * A^T, side by side. `dropped_at` must be the product's.
ValueId add_low_rank(Graph& graph, ValueId product, ValueId down, const std::vector<LowRankTerm>& terms, float scale,
                     Recompute dropped_at);

}  // namespace spillway::ops
