#pragma once

// The two ways in which ops sum a weight's gradient over tokens.

#include <span>

#include "runtime/graph/graph.h"

namespace spillway {
struct Fp8Matrix;
}

namespace spillway::ops {

// sink (+)= scale * out_gradient^T * x. An fp32 sum happens inside the product; a 16-bit one passes through the
// workspace.
void product_into(Kernels& kernels, Matrix out_gradient, Matrix x, const GradientSink& sink, Workspace workspace,
                  float scale = 1);
// The same from codes, whose rows are the tokens' columns: sink (+)= a * b^T.
void product_into(Kernels& kernels, const Fp8Matrix& a, const Fp8Matrix& b, const GradientSink& sink,
                  Workspace workspace);
int64_t product_into_workspace(DType gradient_type, int64_t rows, int64_t cols);
double product_into_bytes(DType gradient_type, int64_t rows, int64_t cols);

// How many fp32 partial sums a vector's gradient is split into: enough to fill a GPU, and decided by the shape alone.
int64_t partial_rows(int64_t terms, int64_t width);

inline int64_t partials_workspace(int64_t terms, int64_t width) {
  return Workspace::bytes_for(DType::kFp32, partial_rows(terms, width), width);
}

// The nodes for the gradients of biases that stand side by side.
void add_bias_gradients(Backward& backward, std::span<const ValueId> biases, ValueId out_gradient);

}  // namespace spillway::ops
