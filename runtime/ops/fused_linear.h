#pragma once

// The ops that runtime/graph/fusion.h puts in the place of several others. They have no derivatives.

#include <memory>
#include <optional>
#include <vector>

#include "runtime/kernels/gating.h"
#include "runtime/ops/lora.h"
#include "runtime/ops/stored_weights.h"

namespace spillway::ops {

struct FusedLinear {
  StoredWeights weights;  // With a gating there is one, in one piece.
  std::vector<LowRankWindow> adapters;
  int64_t rank = 0;  // Of all adapters together.
  std::optional<Gating> gating;
  DType type = DType::kFp32;
  bool on_gpu = false;
};

// x, residual, bias, x * A^T, weights..., each B... -> out; with a gating, gate_up and gated
std::shared_ptr<const Op> fused_linear_op(const FusedLinear& linear);

// gate_up, out_gradient, addend, the gradient of x * A^T, A, weights... -> x's gradient, or gate_up's over it; gated
std::shared_ptr<const Op> fused_input_gradient_op(const FusedLinear& linear);

}  // namespace spillway::ops
