#include "runtime/ops/slot_sums.h"

#include <numeric>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/scale.h"

namespace spillway::ops {
namespace {

// addend, x, counts -> addend + factor * x. The counts are left out where the tokens say how many slots there are.
class SlotSum final : public Op {
 public:
  SlotSum(float factor, int slots_a_token) : factor_(factor), slots_a_token_(slots_a_token) {}
  std::string_view name() const override { return "sum of slots"; }

  void run(const Launch& launch) const override {
    int64_t slots = launch[1].rows * slots_a_token_;
    if (launch[2]) {
      const std::span<const int32_t> each = launch.kernels.of<RoutingKernels>().read_counts(
          {launch.data<int32_t>(2), static_cast<size_t>(launch[2].cols)});
      slots = std::reduce(each.begin(), each.end(), int64_t{0});
    }
    if (slots == 0) return;
    const auto rows = [&](size_t operand) { return by_slot(launch[operand], slots_a_token_).row_range(0, slots); };
    launch.kernels.of<ScaleKernels>().scale({rows(1), rows(3), launch[0] ? rows(0) : Matrix{}, factor_});
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[1];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    if (node.in_place) {
      backward.give(x, out_gradient);
    } else if (const ValueId gradient = backward.gradient_like(x); gradient != kNoValue) {
      backward.add_node({node.op, {backward.take(x), out_gradient, node.inputs[2]}, {gradient}});
      backward.give(x, gradient);
    }
    backward.give(node.inputs[0], out_gradient);
  }

 private:
  float factor_;
  int slots_a_token_;
};

ValueId add_sum(Graph& graph, const HeldSlots& held, ValueId addend, ValueId x, float factor, Recompute dropped_at) {
  const ValueId out = graph.activation("sum of slots", graph.value(x).cols, graph.value(x).sharding);
  graph.add_node({.op = std::make_shared<SlotSum>(factor, held.slots_a_token),
                  .inputs = {addend, x, held.all_counts == kNoValue ? kNoValue : held.counts},
                  .outputs = {out},
                  .dropped_at = dropped_at,
                  .in_place = addend != kNoValue});
  return out;
}

}  // namespace

ValueId scale_slots(Graph& graph, const HeldSlots& held, ValueId x, float factor) {
  return factor == 1 ? x : add_sum(graph, held, kNoValue, x, factor, Recompute::kCheap);
}

ValueId add_to_slots(Graph& graph, const HeldSlots& held, ValueId sum, ValueId term, Recompute dropped_at) {
  return add_sum(graph, held, sum, term, 1, dropped_at);
}

ValueId share_slots(Graph& graph, const HeldSlots& held) {
  return held.all_counts == kNoValue ? held.slots : add_sum(graph, held, kNoValue, held.slots, 1, Recompute::kCheap);
}

}  // namespace spillway::ops
