#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/swiglu.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// a, b -> sum
class Add final : public Op {
 public:
  std::string_view name() const override { return "add"; }
  void run(const Launch& launch) const override {
    launch.kernels.of<BasicKernels>().add(launch[0], launch[1], launch[2]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.take(node.outputs[0]);
    for (const ValueId input : node.inputs) backward.give(input, gradient);
  }
};

// gate_up, out_gradient -> gate_up gradient, over gate_up's bytes, which nothing reads later; optionally out
class SwigluGradient final : public Op {
 public:
  std::string_view name() const override { return "swiglu gradient"; }
  void run(const Launch& launch) const override {
    launch.kernels.of<SwigluKernels>().swiglu_backward(launch[0], launch[1], launch[2], launch[3]);
  }
};

// gate_up -> out
class Swiglu final : public Op {
 public:
  std::string_view name() const override { return "swiglu"; }
  void run(const Launch& launch) const override { launch.kernels.of<SwigluKernels>().swiglu(launch[0], launch[1]); }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    const ValueId out_gradient = backward.take(node.outputs[0]);
    backward.add_node({.op = std::make_shared<SwigluGradient>(),
                       .inputs = {node.inputs[0], out_gradient},
                       .outputs = {gradient, kNoValue},
                       .in_place = true,
                       .remakes = backward.is_shared(out_gradient) ? kNoValue : node.outputs[0]});
    backward.give(node.inputs[0], gradient);
  }
};

}  // namespace

std::shared_ptr<const Op> add_op() { return std::make_shared<Add>(); }

ValueId add(Graph& graph, ValueId a, ValueId b) {
  const Value left = graph.value(a);
  if (left.cols != graph.value(b).cols || left.sharding != graph.value(b).sharding) {
    fail("{} and {} differ in width or sharding", left.name, graph.value(b).name);
  }
  const ValueId out = graph.activation("sum", left.cols, left.sharding);
  graph.add_node({add_op(), {a, b}, {out}});
  return out;
}

ValueId swiglu(Graph& graph, ValueId gate_up) {
  const ValueId out = graph.activation("gated", graph.value(gate_up).cols / 2, graph.value(gate_up).sharding);
  graph.add_node({std::make_shared<Swiglu>(), {gate_up}, {out}, Recompute::kCheap});
  return out;
}

}  // namespace spillway::ops
