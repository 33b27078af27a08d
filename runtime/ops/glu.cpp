#include "runtime/kernels/glu.h"

#include <numeric>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/routing.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/glu_form.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {
namespace {

// A dense MLP is the case of one slot a token, all in use.
class GluOp : public Op {
 public:
  GluOp(const Gating& gating, int slots_a_token) : gating_(gating), slots_a_token_(slots_a_token) {}

  const Gating& gating() const { return gating_; }

 protected:
  int slots_a_token() const { return slots_a_token_; }

  // A function from an operand to the rows of it that are in use.
  auto rows_in_use(const Launch& launch, Matrix counts) const {
    int64_t slots = launch[0].rows * slots_a_token_;
    if (counts) {
      const std::span<const int32_t> each =
          launch.kernels.of<RoutingKernels>().read_counts({counts.row<int32_t>(0), static_cast<size_t>(counts.cols)});
      slots = std::reduce(each.begin(), each.end(), int64_t{0});
    }
    return [&, slots](size_t operand) { return by_slot(launch[operand], slots_a_token_).row_range(0, slots); };
  }

 private:
  Gating gating_;
  int slots_a_token_;
};

// gate_up, out_gradient, counts -> gate_up's gradient, over gate_up's bytes, which nothing reads later; optionally out
class GluGradient final : public GluOp {
 public:
  using GluOp::GluOp;
  std::string_view name() const override { return "gating gradient"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    const auto used = rows_in_use(launch, launch[2]);
    if (used(0).rows > 0) launch.kernels.of<GluKernels>().glu_backward(gating(), used(0), used(1), used(3), used(4));
  }
};

// gate_up, counts -> out
class Glu final : public GluOp {
 public:
  using GluOp::GluOp;
  std::string_view name() const override { return "gating"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    const auto used = rows_in_use(launch, launch[1]);
    if (used(0).rows > 0) launch.kernels.of<GluKernels>().glu(gating(), used(0), used(2));
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (gradient == kNoValue) return;
    backward.add_node({.op = std::make_shared<GluGradient>(gating(), slots_a_token()),
                       .inputs = {node.inputs[0], out_gradient, node.inputs[1]},
                       .outputs = {gradient, kNoValue},
                       .in_place = true,
                       .remakes = backward.is_shared(out_gradient) ? kNoValue : node.outputs[0]});
    backward.give(node.inputs[0], gradient);
  }
};

// x, gate, out_gradient -> x's gradient, the gate's
class SigmoidGateGradient final : public Op {
 public:
  std::string_view name() const override { return "gate gradient"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<GluKernels>().sigmoid_gate_backward(launch[0], launch[1], launch[2], launch[3], launch[4]);
  }
};

// x, gate -> out
class SigmoidGate final : public Op {
 public:
  std::string_view name() const override { return "gate"; }
  bool tokenwise() const override { return true; }
  void run(const Launch& launch) const override {
    launch.kernels.of<GluKernels>().sigmoid_gate(launch[0], launch[1], launch[2]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const std::vector<ValueId>& in = node.inputs;
    const std::vector<ValueId> gradients = {backward.room_for_gradient(in[0]), backward.room_for_gradient(in[1])};
    backward.add_node(
        {std::make_shared<SigmoidGateGradient>(), {in[0], in[1], backward.take(node.outputs[0])}, gradients});
    for (size_t i = 0; i < in.size(); ++i) backward.give(in[i], gradients[i]);
  }
};

}  // namespace

std::optional<Gating> gating_of(const Op& op) {
  const auto* glu = dynamic_cast<const GluOp*>(&op);
  return glu != nullptr ? std::optional(glu->gating()) : std::nullopt;
}

ValueId glu(Graph& graph, ValueId gate_up, const Gating& gating) { return slot_glu(graph, gate_up, gating, 1); }

ValueId slot_glu(Graph& graph, ValueId gate_up, const Gating& gating, int slots_a_token, ValueId counts) {
  const ValueId out = graph.activation("gated", graph.value(gate_up).cols / 2, graph.value(gate_up).sharding);
  graph.add_node({std::make_shared<Glu>(gating, slots_a_token), {gate_up, counts}, {out}, Recompute::kCheap});
  return out;
}

ValueId sigmoid_gate(Graph& graph, ValueId x, ValueId gate) {
  const ValueId out = graph.activation("after gate", graph.value(x).cols, graph.value(x).sharding);
  graph.add_node({std::make_shared<SigmoidGate>(), {x, gate}, {out}, Recompute::kCheap});
  return out;
}

}  // namespace spillway::ops
