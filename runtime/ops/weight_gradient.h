#pragma once

// The two ways in which ops sum a weight's gradient over tokens.

#include "runtime/graph/op.h"

namespace spillway::ops {

// sink (+)= scale * out_gradient^T * x. An fp32 sum happens inside the product; a 16-bit one passes through the
// workspace.
void product_into(Kernels& kernels, Matrix out_gradient, Matrix x, const GradientSink& sink, Workspace workspace,
                  float scale = 1);
int64_t product_into_workspace(DType gradient_type, int64_t rows, int64_t cols);
double product_into_bytes(DType gradient_type, int64_t rows, int64_t cols);

// How many fp32 partial sums a vector's gradient is split into: enough to fill a GPU, and decided by the shape alone.
int64_t partial_rows(int64_t terms, int64_t width);

inline int64_t partials_workspace(int64_t terms, int64_t width) {
  return Workspace::bytes_for(DType::kFp32, partial_rows(terms, width), width);
}

}  // namespace spillway::ops
