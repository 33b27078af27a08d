#include "runtime/ops/thin_experts.h"

#include "runtime/kernels/basic.h"

namespace spillway::ops {
namespace {

constexpr int64_t kGrain = 8;
constexpr int64_t kWidestThinSide = 256;

int64_t padded(int64_t width) { return round_up(width, kGrain); }

}  // namespace

bool takes_padding(int64_t rows, int64_t cols) {
  if (rows % kGrain != 0) return rows < kWidestThinSide && cols % kGrain == 0;
  return cols % kGrain != 0 && cols < kWidestThinSide;
}

int64_t padding_workspace(int64_t experts, int64_t rows, int64_t cols, int64_t slots, DType weight_type) {
  if (!takes_padding(rows, cols)) return 0;
  return Workspace::bytes_for(DType::kBf16, slots, padded(rows % kGrain != 0 ? rows : cols)) +
         Workspace::bytes_for(weight_type, experts * padded(rows), padded(cols));
}

void multiply_padded(Kernels& kernels, GroupedProducts& kernel, const ExpertProducts& products, Workspace workspace) {
  using enum ExpertProducts::Result;
  const int64_t rows = products.outputs.cols;
  const int64_t cols = products.inputs.cols;
  if (!takes_padding(rows, cols)) return kernel.multiply_experts(products);
  auto& basic = kernels.of<BasicKernels>();
  // Results are copied in as well, since a sum, and the slots of other experts, must come back as they were.
  const auto pad = [&](Matrix from, int64_t width) {
    const Matrix to = workspace.take(from.type, from.rows, width);
    basic.fill(to.data, to.bytes(), 0);
    basic.copy(from, to.columns(0, from.cols));
    return to;
  };
  const bool few_rows = rows % kGrain != 0;
  const auto side = few_rows ? &ExpertProducts::outputs : &ExpertProducts::inputs;
  const int64_t experts = products.weights.rows / rows;
  // An expert's missing rows are the end of one long row.
  const Matrix weights =
      few_rows ? Matrix{products.weights.data, products.weights.type, experts, rows * cols} : products.weights;
  const Matrix padded_weights = pad(weights, few_rows ? padded(rows) * cols : padded(cols));

  ExpertProducts wider = products;
  wider.*side = pad(products.*side, padded((products.*side).cols));
  wider.weights = {padded_weights.data, weights.type, experts * padded(rows), padded(cols)};
  kernel.multiply_experts(wider);
  if (products.result == kWeightGradient) basic.copy(padded_weights.columns(0, weights.cols), weights);
  if (products.result == (few_rows ? kOutputs : kInputGradient)) {
    basic.copy((wider.*side).columns(0, (products.*side).cols), products.*side);
  }
}

}  // namespace spillway::ops
