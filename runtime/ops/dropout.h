#pragma once

#include <string_view>

#include "runtime/graph/graph.h"
#include "runtime/kernels/dropout.h"

namespace spillway::ops {

// One place in a model where dropout happens. Its masks follow from its name, the seed, the step, the token's place in
// the step and the column, so nothing is saved for the backward pass and recomputation gives the same bits.
class DropoutSite {
 public:
  DropoutSite() = default;
  DropoutSite(std::string_view name, float rate);

  float rate() const { return rate_; }

  // The same site on a tensor rank whose heads start there, so that no layout changes a mask.
  DropoutSite from_head(int64_t first_head) const;

  // For the micro-batch's tokens from `first_token` on. Evaluation drops nothing.
  Dropout in(const MicroBatch& batch, int64_t first_token = 0) const;

 private:
  float rate_ = 0;
  RandomKey identity_;
  int64_t first_head_ = 0;
};

// x after dropout, plus the residual if there is one.
ValueId dropout(Graph& graph, ValueId x, const DropoutSite& site, ValueId residual = kNoValue);

}  // namespace spillway::ops
