#include "runtime/ops/scale.h"

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/scale.h"

namespace spillway::ops {
namespace {

// x -> out. It is its own derivative.
class Scale final : public Op {
 public:
  explicit Scale(float factor) : factor_(factor) {}
  std::string_view name() const override { return "scale"; }
  void run(const Launch& launch) const override {
    launch.kernels.of<ScaleKernels>().scale(launch[0], factor_, launch[1]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({node.op, {backward.take(node.outputs[0])}, {gradient}});
    backward.give(node.inputs[0], gradient);
  }

 private:
  float factor_;
};

}  // namespace

ValueId scale(Graph& graph, ValueId x, float factor) {
  if (factor == 1) return x;
  const ValueId out = graph.activation("scaled", graph.value(x).cols, graph.value(x).sharding);
  graph.add_node({std::make_shared<Scale>(factor), {x}, {out}, Recompute::kCheap});
  return out;
}

}  // namespace spillway::ops
