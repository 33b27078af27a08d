#include "models/layers/experts.h"

#include "models/layers/projection.h"

namespace spillway {

ValueId expert_mlp(const Layers& mixture, ValueId x, const Experts& experts, const ExpertNames& names,
                   ValueId residual) {
  Graph& graph = mixture.graph;
  const int64_t hidden = graph.value(x).cols;
  x = graph.redistribute(x, Sharding::kShared);

  // Every tensor rank routes all tokens, and has a part of the router's gradient, so it takes a part of the balance
  // loss.
  const int tensor_ranks = graph.mesh().size(Group::kTensor);
  const float balance_weight =
      mixture.tuning->balance_weight / static_cast<float>(experts.layers.size() * tensor_ranks);
  const ValueId router = graph.parameter({mixture.prefix + "gate.weight", {experts.count, hidden}},
                                         {0, mixture.init_deviation}, Sharding::kShared);
  const ops::Routes routes = ops::route(graph, ops::linear(graph, x, {"router", {router}}),
                                        {experts.top_k, experts.normalise, balance_weight});

  const Projection gate_up(mixture, {.inputs = hidden,
                                     .outputs = {{names.gate, experts.intermediate}, {names.up, experts.intermediate}},
                                     .sharding = Sharding::kRows,
                                     .experts = experts.count});
  const Projection down(mixture, {.inputs = experts.intermediate,
                                  .outputs = {{names.down, hidden}},
                                  .sharding = Sharding::kColumns,
                                  .experts = experts.count});
  ops::HeldSlots held = ops::send_to_experts(graph, ops::dispatch(graph, x, routes), routes);
  held.slots = gate_up.apply("experts' gate+up", held);
  held.slots =
      ops::slot_swiglu(graph, held.slots, held.slots_a_token, held.all_counts == kNoValue ? kNoValue : held.counts);
  held.slots = down.apply("experts' down", held);
  const ValueId slots = ops::return_from_experts(graph, held, routes);

  if (tensor_ranks == 1) return ops::combine(graph, slots, routes, residual);
  return ops::add(graph, graph.redistribute(ops::combine(graph, slots, routes, kNoValue), Sharding::kReplicated),
                  residual);
}

}  // namespace spillway
