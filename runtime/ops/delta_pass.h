#pragma once

#include <span>

#include "runtime/kernels/delta_net.h"
#include "runtime/kernels/kernels.h"

namespace spillway::ops {

struct DeltaOperands {
  std::span<const int32_t> row_starts;  // With the end of the last row.
  Matrix qkv;
  Matrix gates;
  DeltaWeights weights;
  Matrix out;     // Before the norm.
  Matrix states;  // fp32 and compact, tokens x state_columns(). It holds the states between the parts of long rows.
};

// A sink may be null.
struct DeltaGradients {
  Matrix of_result;
  Matrix of_qkv;
  Matrix of_z;
  Matrix of_gates;
  GradientSink convolution, log_rates, step_biases, norm_weight;
};

// Takes a micro-batch through the kernels in pieces, which caps the workspace however long its rows are. The backward
// pass makes the convolution and the chunks' states again, so that nothing of them is kept.
struct DeltaPass {
  DeltaNet shape;
  DType type = DType::kFp32;
  bool chunked = false;
  int tokens_a_piece = kMostDeltaTokens;  // A multiple of kDeltaChunk.

  DeltaKernels& kernels_in(Kernels& kernels) const;
  int64_t state_columns() const { return ceil_div<int64_t>(shape.state_elements(), tokens_a_piece); }
  int64_t workspace_bytes(int64_t tokens, bool backward) const;

  // Up to the norm.
  void forward(DeltaKernels& delta, const DeltaOperands& operands, std::span<std::byte> bytes) const;

  // From the norm on.
  void backward(Kernels& kernels, DeltaKernels& delta, const DeltaOperands& operands, const GatedNorm& norm,
                const DeltaGradients& gradients, std::span<std::byte> bytes) const;
};

}  // namespace spillway::ops
