#include "runtime/ops/scale.h"

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/scale.h"

namespace spillway::ops {
namespace {

// x, addend, scalar -> out. It is its own derivative.
class Scale final : public Op {
 public:
  explicit Scale(float factor) : factor_(factor) {}
  std::string_view name() const override { return "scale"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<ScaleKernels>().scale({launch[0], launch[3], launch[1], factor_, launch[2]});
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (const ValueId gradient = backward.gradient_like(x); gradient != kNoValue) {
      backward.add_node({node.op, {out_gradient, backward.take(x), node.inputs[2]}, {gradient}});
      backward.give(x, gradient);
    }
    backward.give(node.inputs[1], out_gradient);
  }

 private:
  float factor_;
};

ValueId add_scale(Graph& graph, std::vector<ValueId> inputs, float factor) {
  const ValueId out = graph.activation("scaled", graph.value(inputs[0]).cols, graph.value(inputs[0]).sharding);
  graph.add_node({std::make_shared<Scale>(factor), std::move(inputs), {out}});
  return out;
}

}  // namespace

ValueId scale(Graph& graph, ValueId x, float factor, ValueId residual) {
  return factor == 1 && residual == kNoValue ? x : add_scale(graph, {x, residual, kNoValue}, factor);
}

ValueId scale_by(Graph& graph, ValueId x, ValueId constant) { return add_scale(graph, {x, kNoValue, constant}, 1); }

}  // namespace spillway::ops
