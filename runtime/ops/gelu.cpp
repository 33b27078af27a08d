#include "runtime/kernels/gelu.h"
#include "runtime/graph/autodiff.h"
#include "runtime/ops/classic.h"

namespace spillway::ops {
namespace {

// x, out_gradient -> x_gradient, over x's bytes: nothing reads those later.
class GeluGradient final : public Op {
 public:
  explicit GeluGradient(Gelu kind) : kind_(kind) {}
  std::string_view name() const override { return "gelu gradient"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<GeluKernels>().gelu_backward(kind_, launch[0], launch[1], launch[2]);
  }

 private:
  Gelu kind_;
};

// x -> out
class GeluOp final : public Op {
 public:
  explicit GeluOp(Gelu kind) : kind_(kind) {}
  std::string_view name() const override { return "gelu"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override { launch.kernels.of<GeluKernels>().gelu(kind_, launch[0], launch[1]); }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({.op = std::make_shared<GeluGradient>(kind_),
                       .inputs = {node.inputs[0], backward.take(node.outputs[0])},
                       .outputs = {gradient},
                       .in_place = true});
    backward.give(node.inputs[0], gradient);
  }

 private:
  Gelu kind_;
};

}  // namespace

ValueId gelu(Graph& graph, ValueId x, Gelu kind) {
  const ValueId out = graph.activation("gelu", graph.value(x).cols, graph.value(x).sharding);
  graph.add_node({std::make_shared<GeluOp>(kind), {x}, {out}, Recompute::kCheap});
  return out;
}

}  // namespace spillway::ops
