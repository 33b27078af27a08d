#include "runtime/ops/weight_gradient.h"

#include <algorithm>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/fp8_matrix.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/sums.h"

namespace spillway::ops {
namespace {

int64_t rows_a_piece(int64_t rows, int64_t cols) {
  constexpr int64_t kMostElements = int64_t{1} << 27;
  return std::min(rows, round_up(ceil_div(rows, ceil_div(rows * cols, kMostElements)), 256));
}

// multiply(first row, into, addend) makes those rows of the term.
template <class Multiply>
void sum_into(Kernels& kernels, const GradientSink& sink, Workspace workspace, const Multiply& multiply) {
  const Matrix sum = sink.values;
  if (!sink.accumulate || sum.type == DType::kFp32) return multiply(0, sum, sink.accumulate ? sum : Matrix{});
  // The plan is for the most rows that a rank has, and one row less may want longer pieces.
  const int64_t room = std::ssize(workspace.rest()) / (sum.cols * size_of(sum.type));
  const Matrix scratch = workspace.take(sum.type, std::min(rows_a_piece(sum.rows, sum.cols), room), sum.cols);
  for (int64_t first = 0; first < sum.rows; first += scratch.rows) {
    const Matrix term = scratch.row_range(0, std::min(scratch.rows, sum.rows - first));
    multiply(first, term, Matrix{});
    kernels.of<SumKernels>().accumulate(term, sum.row_range(first, term.rows), sink.key, first * sum.cols);
  }
}

// out_gradient -> bias gradient
class BiasGradient final : public Op {
 public:
  BiasGradient(int64_t column, int64_t width) : column_(column), width_(width) {}
  std::string_view name() const override { return "bias gradient"; }
  bool tokenwise() const override { return true; }
  int64_t workspace_bytes(const TaskShape& task) const override {
    return partials_workspace(task.extent.tokens, width_);
  }

  void run(const Launch& launch) const override {
    const Matrix partials =
        Workspace(launch.workspace).take(DType::kFp32, partial_rows(launch[0].rows, width_), width_);
    launch.kernels.of<SumKernels>().partial_sums(launch[0].columns(column_, width_), partials);
    launch.kernels.of<SumKernels>().sum_partials(partials, launch.sink(1));
  }

 private:
  int64_t column_, width_;
};

}  // namespace

void product_into(Kernels& kernels, Matrix out_gradient, Matrix x, const GradientSink& sink, Workspace workspace,
                  float scale) {
  sum_into(kernels, sink, workspace, [&](int64_t first, Matrix into, Matrix addend) {
    kernels.of<ProductKernels>().multiply({.a = out_gradient.columns(first, into.rows),
                                           .b = x,
                                           .out = into,
                                           .transpose_a = true,
                                           .scale = scale,
                                           .addend = addend});
  });
}

void product_into(Kernels& kernels, const Fp8Matrix& a, const Fp8Matrix& b, const GradientSink& sink,
                  Workspace workspace) {
  sum_into(kernels, sink, workspace, [&](int64_t first, Matrix into, Matrix addend) {
    kernels.of<ProductKernels>().multiply_fp8(
        {.a = a.row_range(first, into.rows), .b = b, .out = into, .addend = addend, .long_sums = true});
  });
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

void add_bias_gradients(Backward& backward, std::span<const ValueId> biases, ValueId out_gradient) {
  int64_t column = 0;
  for (const ValueId bias : biases) {
    const int64_t width = backward.graph().value(bias).cols;
    if (const ValueId gradient = backward.gradient_like(bias); gradient != kNoValue)
      backward.add_node({std::make_shared<BiasGradient>(column, width), {out_gradient}, {gradient}});
    column += width;
  }
}

}  // namespace spillway::ops
