#include "runtime/kernels/slots.h"
#include "runtime/graph/autodiff.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/slot_form.h"

namespace spillway::ops {
namespace {

class SlotOp : public Op {
 public:
  explicit SlotOp(const Routes& routes) : routes_(routes) {}

  virtual std::optional<SlotForm> form() const { return std::nullopt; }

 protected:
  const Routes& routes() const { return routes_; }
  int top_k() const { return routes_.top_k; }
  Matrix sorted(const Launch& launch, size_t operand) const { return by_slot(launch[operand], top_k()); }

 private:
  Routes routes_;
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

std::shared_ptr<const Op> dispatch_op(const Routes& routes);

// slots, places, weights, addend -> out. Without weights, it and Dispatch are each other's derivative.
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
    if (in[2] == kNoValue && backward.wants(in[0])) {
      const ValueId gradient = backward.gradient_like(in[0]);
      backward.add_node({dispatch_op(routes()), {out_gradient, in[1]}, {gradient}});
      backward.give(in[0], gradient);
    } else if (backward.wants(in[0]) || backward.wants(in[2])) {
      const std::vector<ValueId> gradients = {backward.room_for_gradient(in[0]), backward.gradient_like(in[2])};
      backward.add_node({.op = std::make_shared<CombineGradient>(routes()),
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
  std::optional<SlotForm> form() const override { return SlotForm{{}, routes().sources}; }

  void run(const Launch& launch) const override {
    launch.kernels.of<SlotKernels>().dispatch(launch[0], {launch.data<int32_t>(1), top_k()}, sorted(launch, 2));
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    if (!backward.wants(x)) return;
    const ValueId gradient = backward.gradient_like(x);
    backward.add_node({std::make_shared<Combine>(routes()),
                       {backward.take(node.outputs[0]), node.inputs[1], kNoValue, backward.take(x)},
                       {gradient}});
    backward.give(x, gradient);
  }
};

std::shared_ptr<const Op> dispatch_op(const Routes& routes) { return std::make_shared<Dispatch>(routes); }

// gate_up, out_gradient, places, weights -> gate_up's gradient, over gate_up; weights' gradient; optionally out
class WeightedGluGradient final : public SlotOp {
 public:
  WeightedGluGradient(const Gating& gating, const Routes& routes) : SlotOp(routes), gating_(gating) {}
  std::string_view name() const override { return "gating gradient"; }
  std::optional<SlotForm> form() const override { return SlotForm{gating_, routes().sources}; }

  void run(const Launch& launch) const override {
    launch.kernels.of<SlotKernels>().weighted_glu_backward(
        gating_, sorted(launch, 4), {launch.data<int32_t>(2), top_k(), launch.data<float>(3)}, sorted(launch, 1),
        launch.data<float>(5), static_cast<bool>(launch[6]));
  }

 private:
  Gating gating_;
};

// gate_up, places, weights -> out
class WeightedGlu final : public SlotOp {
 public:
  WeightedGlu(const Gating& gating, const Routes& routes) : SlotOp(routes), gating_(gating) {}
  std::string_view name() const override { return "gating"; }
  std::optional<SlotForm> form() const override { return SlotForm{gating_, routes().sources}; }

  void run(const Launch& launch) const override {
    launch.kernels.of<SlotKernels>().weighted_glu(
        gating_, sorted(launch, 0), {launch.data<int32_t>(1), top_k(), launch.data<float>(2)}, sorted(launch, 3));
  }

  void backward(Backward& backward, const Node& node) const override {
    const std::vector<ValueId>& in = node.inputs;
    const ValueId out_gradient = backward.take(node.outputs[0]);
    const std::vector<ValueId> gradients = {backward.room_for_gradient(in[0]), backward.room_for_gradient(in[2]),
                                            kNoValue};
    backward.add_node({.op = std::make_shared<WeightedGluGradient>(gating_, routes()),
                       .inputs = {in[0], out_gradient, in[1], in[2]},
                       .outputs = gradients,
                       .in_place = true,
                       .remakes = backward.is_shared(out_gradient) ? kNoValue : node.outputs[0]});
    backward.give(in[0], gradients[0]);
    backward.give(in[2], gradients[1]);
  }

 private:
  Gating gating_;
};

}  // namespace

std::optional<SlotForm> slot_form_of(const Op& op) {
  const auto* slots = dynamic_cast<const SlotOp*>(&op);
  return slots != nullptr ? slots->form() : std::nullopt;
}

ValueId dispatch(Graph& graph, ValueId x, const Routes& routes) {
  const ValueId out = graph.activation("dispatched", graph.value(x).cols * routes.top_k, graph.value(x).sharding);
  graph.add_node({dispatch_op(routes), {x, routes.places}, {out}, Recompute::kCheap});
  return out;
}

ValueId weighted_glu(Graph& graph, ValueId gate_up, const Gating& gating, const Routes& routes) {
  const ValueId out = graph.activation("gated", graph.value(gate_up).cols / 2, graph.value(gate_up).sharding);
  graph.add_node({std::make_shared<WeightedGlu>(gating, routes),
                  {gate_up, routes.places, routes.weights},
                  {out},
                  Recompute::kCheap});
  return out;
}

std::shared_ptr<const Op> combine_op(const Routes& routes) { return std::make_shared<Combine>(routes); }

ValueId combine(Graph& graph, ValueId slots, const Routes& routes, ValueId residual) {
  const ValueId out = graph.activation("combined", graph.value(slots).cols / routes.top_k, graph.value(slots).sharding);
  graph.add_node({combine_op(routes), {slots, routes.places, routes.weights, residual}, {out}});
  return out;
}

}  // namespace spillway::ops
