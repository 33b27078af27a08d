#include "runtime/graph/autodiff.h"

#include <numeric>
#include "runtime/kernels/routing.h"
#include "runtime/kernels/slots.h"
#include "runtime/kernels/swiglu.h"
#include "runtime/ops/experts.h"

namespace spillway::ops {
namespace {

class SlotOp : public Op {
 public:
  explicit SlotOp(int top_k) : top_k_(top_k) {}

 protected:
  int top_k() const { return top_k_; }
  Matrix sorted(const Launch& launch, size_t operand) const { return by_slot(launch[operand], top_k_); }

  int64_t slots_in_use(const Launch& launch, size_t counts_operand) const {
    const Matrix counts = launch[counts_operand];
    if (!counts) return sorted(launch, 0).rows;
    const std::span<const int32_t> each =
        launch.kernels.of<RoutingKernels>().read_counts({counts.row<int32_t>(0), static_cast<size_t>(counts.cols)});
    return std::reduce(each.begin(), each.end(), int64_t{0});
  }

 private:
  int top_k_;
};

// slots, places, weights, out_gradient -> slots' gradient over the slots, weights' gradient
class CombineGradient final : public SlotOp {
 public:
  using SlotOp::SlotOp;
  std::string_view name() const override { return "combine gradient"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<SlotKernels>().combine_backward(
        sorted(launch, 4), {launch.data<int32_t>(1), top_k(), launch.data<float>(2)}, launch[3], launch.data<float>(5));
  }
};

// slots, places, weights, addend -> out. Without weights it is the derivative of Dispatch.
class Combine final : public SlotOp {
 public:
  using SlotOp::SlotOp;
  std::string_view name() const override { return "combine"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<SlotKernels>().combine(
        sorted(launch, 0), {launch.data<int32_t>(1), top_k(), launch.data<float>(2)}, launch[3], launch[4]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const std::vector<ValueId>& in = node.inputs;
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (backward.wants(in[0])) {
      const std::vector<ValueId> gradients = {backward.gradient_like(in[0]), backward.gradient_like(in[2])};
      backward.add_node({.op = std::make_shared<CombineGradient>(top_k()),
                         .inputs = {in[0], in[1], in[2], out_gradient},
                         .outputs = gradients,
                         .in_place = true});
      backward.give(in[0], gradients[0]);
      backward.give(in[2], gradients[1]);
    }
    backward.give(in[3], out_gradient);
  }
};

// x, places -> slots
class Dispatch final : public SlotOp {
 public:
  using SlotOp::SlotOp;
  std::string_view name() const override { return "dispatch"; }

  void run(const Launch& launch) const override {
    launch.kernels.of<SlotKernels>().dispatch(launch[0], {launch.data<int32_t>(1), top_k()}, sorted(launch, 2));
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    if (!backward.wants(x)) return;
    const ValueId gradient = backward.gradient_like(x);
    backward.add_node({std::make_shared<Combine>(top_k()),
                       {backward.take(node.outputs[0]), node.inputs[1], kNoValue, backward.take(x)},
                       {gradient}});
    backward.give(x, gradient);
  }
};

// gate_up, out_gradient, counts -> gate_up's gradient, over gate_up; optionally out
class SlotSwigluGradient final : public SlotOp {
 public:
  using SlotOp::SlotOp;
  std::string_view name() const override { return "swiglu gradient"; }

  void run(const Launch& launch) const override {
    const int64_t slots = slots_in_use(launch, 2);
    const auto used = [&](size_t operand) { return sorted(launch, operand).row_range(0, slots); };
    if (slots > 0) launch.kernels.of<SwigluKernels>().swiglu_backward(used(0), used(1), used(3), used(4));
  }
};

// gate_up, counts -> out
class SlotSwiglu final : public SlotOp {
 public:
  using SlotOp::SlotOp;
  std::string_view name() const override { return "swiglu"; }

  void run(const Launch& launch) const override {
    const int64_t slots = slots_in_use(launch, 1);
    if (slots > 0)
      launch.kernels.of<SwigluKernels>().swiglu(sorted(launch, 0).row_range(0, slots),
                                                sorted(launch, 2).row_range(0, slots));
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    const ValueId out_gradient = backward.take(node.outputs[0]);
    backward.add_node({.op = std::make_shared<SlotSwigluGradient>(top_k()),
                       .inputs = {node.inputs[0], out_gradient, node.inputs[1]},
                       .outputs = {gradient, kNoValue},
                       .in_place = true,
                       .remakes = backward.is_shared(out_gradient) ? kNoValue : node.outputs[0]});
    backward.give(node.inputs[0], gradient);
  }
};

}  // namespace

ValueId dispatch(Graph& graph, ValueId x, const Routes& routes) {
  const ValueId out = graph.activation("dispatched", graph.value(x).cols * routes.top_k, graph.value(x).sharding);
  graph.add_node({std::make_shared<Dispatch>(routes.top_k), {x, routes.places}, {out}, Recompute::kCheap});
  return out;
}

ValueId slot_swiglu(Graph& graph, ValueId gate_up, int slots_a_token, ValueId counts) {
  const ValueId out = graph.activation("gated", graph.value(gate_up).cols / 2, graph.value(gate_up).sharding);
  graph.add_node({std::make_shared<SlotSwiglu>(slots_a_token), {gate_up, counts}, {out}, Recompute::kCheap});
  return out;
}

ValueId combine(Graph& graph, ValueId slots, const Routes& routes, ValueId residual) {
  const ValueId out = graph.activation("combined", graph.value(slots).cols / routes.top_k, graph.value(slots).sharding);
  graph.add_node({std::make_shared<Combine>(routes.top_k), {slots, routes.places, routes.weights, residual}, {out}});
  return out;
}

}  // namespace spillway::ops
