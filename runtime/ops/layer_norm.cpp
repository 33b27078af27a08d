#include "runtime/kernels/layer_norm.h"
#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/classic.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// x, weight, out_gradient, addend -> x_gradient, weight gradient, bias gradient
class LayerNormGradient final : public Op {
 public:
  LayerNormGradient(int64_t width, float epsilon) : width_(width), epsilon_(epsilon) {}
  std::string_view name() const override { return "layer norm gradient"; }
  bool tokenwise() const override { return true; }
  int64_t workspace_bytes(const TaskShape& task) const override {
    return partials_workspace(task.extent.tokens, width_);
  }

  void run(const Launch& launch) const override {
    const Matrix partials =
        Workspace(launch.workspace).take(DType::kFp32, partial_rows(launch[0].rows, width_), width_);
    launch.kernels.of<LayerNormKernels>().layer_norm_backward({launch[0], launch[1], epsilon_},
                                                              {launch[2], launch[3], launch[4], partials});
    if (const GradientSink sink = launch.sink(5)) launch.kernels.of<SumKernels>().sum_partials(partials, sink);
    if (const GradientSink sink = launch.sink(6)) {
      launch.kernels.of<SumKernels>().partial_sums(launch[2], partials);
      launch.kernels.of<SumKernels>().sum_partials(partials, sink);
    }
  }

 private:
  int64_t width_;
  float epsilon_;
};

// x, weight, bias -> out
class LayerNorm final : public Op {
 public:
  explicit LayerNorm(float epsilon) : epsilon_(epsilon) {}
  std::string_view name() const override { return "layer norm"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<LayerNormKernels>().layer_norm({launch[0], launch[1], epsilon_}, launch[2], launch[3]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const ValueId x_gradient = backward.room_for_gradient(x);
    backward.add_node({std::make_shared<LayerNormGradient>(backward.graph().value(x).cols, epsilon_),
                       {x, node.inputs[1], backward.take(node.outputs[0]), backward.take(x)},
                       {x_gradient, backward.gradient_like(node.inputs[1]), backward.gradient_like(node.inputs[2])}});
    backward.give(x, x_gradient);
  }

 private:
  float epsilon_;
};

}  // namespace

ValueId layer_norm(Graph& graph, ValueId x, ValueId weight, ValueId bias, float epsilon) {
  const int64_t width = graph.value(x).cols;
  if (graph.value(weight).cols != width || graph.value(bias).cols != width) {
    fail("{} or its bias does not have {} elements", graph.value(weight).name, width);
  }
  const ValueId out = graph.activation("normed", width, graph.value(x).sharding);
  graph.add_node({std::make_shared<LayerNorm>(epsilon), {x, weight, bias}, {out}, Recompute::kCheap});
  return out;
}

}  // namespace spillway::ops
