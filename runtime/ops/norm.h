#pragma once

#include <optional>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/kernels/attention_shape.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/rotary.h"
#include "runtime/ops/columns.h"

namespace spillway::ops {

// How a norm differs from x / rms(x) * weight: it gives scale * (offset + weight) * x / rms(x) + residual.
struct NormTerms {
  float offset = 0;
  float scale = 1;
  ValueId residual = kNoValue;
};

// Over each run of x's columns that is as long as the weight.
ValueId rms_norm(Graph& graph, ValueId x, ValueId weight, float epsilon, const NormTerms& terms = {});

struct NormPart {
  ColumnRuns columns;
  ValueId weight = kNoValue;  // Without one the gain is 1. One that is sharded by columns spans the ranks' runs.
  bool normed = true;         // Otherwise it is only copied.
};

// The parts side by side, each run normed alone. Two parts have the same columns or none in common.
ValueId norm_parts(Graph& graph, ValueId x, const std::vector<NormPart>& parts, float epsilon, const NormTerms& terms);

// If the last node norms each query and key head, makes it rotate them too, and says so.
bool rotate_in_norm(Graph& graph, const AttentionShape& shape, const Rotary& rotary);

// If the op only norms whole rows of its first input, by the weight that is its last: that norm, without its matrices.
// For an op that does its work on the side.
std::optional<Norm> whole_row_norm_of(const Op& op);

}  // namespace spillway::ops
