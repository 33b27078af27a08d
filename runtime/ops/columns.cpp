#include "runtime/ops/columns.h"

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/scale.h"

namespace spillway::ops {
namespace {

class ColumnsOp : public Op {
 public:
  ColumnsOp(const ColumnRuns& runs, DType type) : runs_(runs), type_(type) {}
  Cost cost(const TaskShape& task) const override {
    return {.bytes = 2.0 * static_cast<double>(task.extent.tokens * runs_.width() * size_of(type_))};
  }

 protected:
  const ColumnRuns& runs() const { return runs_; }

 private:
  ColumnRuns runs_;
  DType type_;
};

// x's gradient so far (optional), out_gradient -> x's gradient, over the former
class ColumnsGradient final : public ColumnsOp {
 public:
  using ColumnsOp::ColumnsOp;
  std::string_view name() const override { return "columns gradient"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    if (!launch[0]) launch.kernels.of<BasicKernels>().fill(launch[2].data, launch[2].bytes(), 0);
    const Matrix sum = runs().span_of(launch[2]);
    launch.kernels.of<ScaleKernels>().scale(
        {.x = launch[1], .out = sum, .addend = sum, .run = runs().run, .runs = runs().runs, .out_pitch = runs().pitch});
  }
};

// x -> out
class Columns final : public ColumnsOp {
 public:
  using ColumnsOp::ColumnsOp;
  std::string_view name() const override { return "columns"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    launch.kernels.of<ScaleKernels>().scale({.x = runs().span_of(launch[0]),
                                             .out = launch[1],
                                             .run = runs().run,
                                             .runs = runs().runs,
                                             .x_pitch = runs().pitch});
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const ValueId earlier = backward.take(x);
    if (earlier != kNoValue && backward.is_shared(earlier))
      fail("{} shares its gradient, so its columns cannot add to that", backward.graph().value(x).name);
    const ValueId gradient = backward.gradient_like(x);
    backward.add_node({.op = std::make_shared<ColumnsGradient>(runs(), backward.graph().type()),
                       .inputs = {earlier, backward.take(node.outputs[0])},
                       .outputs = {gradient},
                       .in_place = earlier != kNoValue});
    backward.give(x, gradient);
  }
};

// left, right -> out
class Join final : public Op {
 public:
  std::string_view name() const override { return "join"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    launch.kernels.of<BasicKernels>().copy(launch[0], launch[2].columns(0, launch[0].cols));
    launch.kernels.of<BasicKernels>().copy(launch[1], launch[2].columns(launch[0].cols, launch[1].cols));
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    int64_t first = 0;
    for (const ValueId side : node.inputs) {
      const ColumnRuns runs{first, backward.graph().value(side).cols};
      first += runs.run;
      if (!backward.wants(side)) continue;
      const ValueId gradient = backward.gradient_like(side);
      backward.add_node({std::make_shared<Columns>(runs, backward.graph().type()), {out_gradient}, {gradient}});
      backward.give(side, gradient);
    }
  }
};

}  // namespace

ValueId columns(Graph& graph, ValueId x, const ColumnRuns& runs, Recompute dropped_at) {
  const ValueId out = graph.activation("columns", runs.width(), graph.value(x).sharding);
  graph.add_node({std::make_shared<Columns>(runs, graph.type()), {x}, {out}, dropped_at});
  return out;
}

ValueId join(Graph& graph, ValueId left, ValueId right) {
  const ValueId out =
      graph.activation("joined", graph.value(left).cols + graph.value(right).cols, graph.value(left).sharding);
  graph.add_node({std::make_shared<Join>(), {left, right}, {out}, Recompute::kCheap});
  return out;
}

}  // namespace spillway::ops
