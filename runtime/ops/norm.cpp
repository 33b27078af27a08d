#include "runtime/kernels/norm.h"
#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/ops.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// Weight i normalises the next widths[i] columns, in runs of its own length. Columns after those pass unchanged.
struct NormLayout {
  std::vector<int64_t> widths;
  int64_t run = 0;
  float epsilon = 0;
};

// x, out_gradient, addend, weights... -> x_gradient, weight gradients...
class NormGradient final : public Op {
 public:
  explicit NormGradient(NormLayout layout) : layout_(std::move(layout)) {}
  std::string_view name() const override { return "norm gradient"; }

  // The first weight's columns are the widest.
  int64_t workspace_bytes(const TaskShape& task) const override {
    return partials_workspace(task.extent.tokens * (layout_.widths[0] / layout_.run), layout_.run);
  }

  void run(const Launch& launch) const override {
    const size_t weights = layout_.widths.size();
    const Matrix x = launch[0];
    const Matrix x_gradient = launch[3 + weights];
    int64_t column = 0;
    for (size_t i = 0; i < weights; column += layout_.widths[i++]) {
      const auto part = [&](Matrix matrix) { return matrix.columns(column, layout_.widths[i]); };
      const int64_t rows = partial_rows(x.rows * (layout_.widths[i] / layout_.run), layout_.run);
      const Matrix partials = Workspace(launch.workspace).take(DType::kFp32, rows, layout_.run);
      launch.kernels.of<NormKernels>().rms_norm_backward(
          {part(x), launch[3 + i], layout_.epsilon}, {part(launch[1]), part(launch[2]), part(x_gradient), partials});
      if (const GradientSink sink = launch.sink(4 + weights + i))
        launch.kernels.of<SumKernels>().sum_partials(partials, sink);
    }
    if (const int64_t rest = x.cols - column; rest > 0) {
      launch.kernels.of<BasicKernels>().copy(launch[1].columns(column, rest), x_gradient.columns(column, rest));
    }
  }

 private:
  NormLayout layout_;
};

// x, weights... -> out
class NormOp final : public Op {
 public:
  explicit NormOp(NormLayout layout) : layout_(std::move(layout)) {}
  std::string_view name() const override { return "norm"; }

  void run(const Launch& launch) const override {
    const Matrix x = launch[0];
    const Matrix out = launch[1 + layout_.widths.size()];
    int64_t column = 0;
    for (size_t i = 0; i < layout_.widths.size(); column += layout_.widths[i++]) {
      launch.kernels.of<NormKernels>().rms_norm({x.columns(column, layout_.widths[i]), launch[1 + i], layout_.epsilon},
                                                out.columns(column, layout_.widths[i]));
    }
    if (const int64_t rest = x.cols - column; rest > 0) {
      launch.kernels.of<BasicKernels>().copy(x.columns(column, rest), out.columns(column, rest));
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const bool whole_rows = layout_.widths[0] == backward.graph().value(x).cols;
    Node gradient{std::make_shared<NormGradient>(layout_),
                  {x, backward.take(node.outputs[0]), whole_rows ? backward.take(x) : kNoValue},
                  {backward.gradient_like(backward.wants(x) ? x : node.outputs[0])}};
    for (size_t i = 1; i < node.inputs.size(); ++i) {
      gradient.inputs.push_back(node.inputs[i]);
      gradient.outputs.push_back(backward.gradient_like(node.inputs[i]));
    }
    backward.add_node(gradient);
    backward.give(x, gradient.outputs[0]);
  }

 private:
  NormLayout layout_;
};

ValueId add_norm(Graph& graph, std::vector<ValueId> inputs, NormLayout layout) {
  for (size_t i = 1; i < inputs.size(); ++i) {
    const Value& weight = graph.value(inputs[i]);
    if (weight.cols != layout.run) fail("{} has {} elements, not {}", weight.name, weight.cols, layout.run);
  }
  const ValueId out = graph.activation("normed", graph.value(inputs[0]).cols, graph.value(inputs[0]).sharding);
  graph.add_node({std::make_shared<NormOp>(std::move(layout)), std::move(inputs), {out}, Recompute::kCheap});
  return out;
}

}  // namespace

ValueId rms_norm(Graph& graph, ValueId x, ValueId weight, float epsilon) {
  const int64_t width = graph.value(x).cols;
  return add_norm(graph, {x, weight}, {{width}, width, epsilon});
}

ValueId head_norm(Graph& graph, ValueId qkv, ValueId query_weight, ValueId key_weight, const AttentionShape& shape,
                  float epsilon) {
  return add_norm(graph, {qkv, query_weight, key_weight},
                  {{shape.query_width(), shape.key_width()}, shape.head_size, epsilon});
}

}  // namespace spillway::ops
