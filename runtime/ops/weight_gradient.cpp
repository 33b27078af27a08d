#include "runtime/ops/weight_gradient.h"

#include <algorithm>

#include "runtime/kernels/product.h"
#include "runtime/kernels/sums.h"

namespace spillway::ops {
namespace {

int64_t rows_a_piece(int64_t rows, int64_t cols) {
  constexpr int64_t kMostElements = int64_t{1} << 27;
  return std::min(rows, round_up(ceil_div(rows, ceil_div(rows * cols, kMostElements)), 256));
}

}  // namespace

void product_into(Kernels& kernels, Matrix out_gradient, Matrix x, const GradientSink& sink, Workspace workspace,
                  float scale) {
  const Matrix sum = sink.values;
  if (!sink.accumulate || sum.type == DType::kFp32) {
    kernels.of<ProductKernels>().multiply({.a = out_gradient,
                                           .b = x,
                                           .out = sum,
                                           .transpose_a = true,
                                           .scale = scale,
                                           .addend = sink.accumulate ? sum : Matrix{}});
    return;
  }
  // The plan is for the most rows that a rank has, and one row less may want longer pieces.
  const int64_t room = std::ssize(workspace.rest()) / (sum.cols * size_of(sum.type));
  const Matrix scratch = workspace.take(sum.type, std::min(rows_a_piece(sum.rows, sum.cols), room), sum.cols);
  for (int64_t first = 0; first < sum.rows; first += scratch.rows) {
    const Matrix term = scratch.row_range(0, std::min(scratch.rows, sum.rows - first));
    kernels.of<ProductKernels>().multiply(
        {.a = out_gradient.columns(first, term.rows), .b = x, .out = term, .transpose_a = true, .scale = scale});
    kernels.of<SumKernels>().accumulate(term, sum.row_range(first, term.rows), sink.key, first * sum.cols);
  }
}

int64_t product_into_workspace(DType gradient_type, int64_t rows, int64_t cols) {
  return gradient_type == DType::kFp32 ? 0 : Workspace::bytes_for(gradient_type, rows_a_piece(rows, cols), cols);
}

double product_into_bytes(DType gradient_type, int64_t rows, int64_t cols) {
  return gradient_type == DType::kFp32 ? 0 : 6 * static_cast<double>(rows * cols);
}

int64_t partial_rows(int64_t terms, int64_t width) {
  return std::min(ceil_div<int64_t>(terms, 4), std::clamp<int64_t>((int64_t{1} << 20) / width, 264, 8448));
}

}  // namespace spillway::ops
