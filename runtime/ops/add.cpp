#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// a, b -> sum
class Add final : public Op {
 public:
  std::string_view name() const override { return "add"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<BasicKernels>().add(launch[0], launch[1], launch[2]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.take(node.outputs[0]);
    for (const ValueId input : node.inputs) backward.give(input, gradient);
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

}  // namespace spillway::ops
