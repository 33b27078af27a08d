#pragma once

#include <span>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/ops/dropout.h"

namespace spillway::ops {

// One projection's adapter within a fused product.
struct LowRankTerm {
  ValueId up = kNoValue;  // B: the projection's width x the rank.
  int64_t column = 0;     // Where the projection starts in the product.
  float scale = 1;
};

// Where a term lies in the product and in `down`.
struct LowRankWindow {
  int64_t column = 0;
  int64_t width = 0;
  int64_t down_column = 0;
  int64_t rank = 0;
  float scale = 1;

  Matrix wide(Matrix product) const { return product.columns(column, width); }
  Matrix narrow(Matrix down) const { return down.columns(down_column, rank); }
};

// Adds scale * down * B^T to each term's columns of `product`, in place, so nothing else may read `product`. `down`
// holds each term's x * A^T, side by side. `dropped_at` must be the product's.
ValueId add_low_rank(Graph& graph, ValueId product, ValueId down, const std::vector<LowRankTerm>& terms,
                     Recompute dropped_at);

// The terms of an op that add_low_rank() made, whose inputs are the product, `down` and each B. None for any other.
std::span<const LowRankWindow> windows_of(const Op& op);
// Has such a node, once its derivative is written down, leave out the product and write nothing but its terms.
void write_terms_alone(Node& adds);

// dropout(x) * A^T for each A, side by side, each with a mask of its own. No layout changes a mask.
ValueId down_after_dropout(Graph& graph, ValueId x, const std::vector<ValueId>& downs, std::vector<DropoutSite> sites);

}  // namespace spillway::ops
