#include "models/layers/experts.h"

#include "models/layers/projection.h"

namespace spillway {

ops::Routes route_by(const Layers& layers, const std::string& name, ValueId x, const Experts& experts) {
  Graph& graph = layers.graph;
  const Projection router(layers, {.inputs = graph.value(x).cols,
                                   .outputs = {{name, experts.count}},
                                   .sharding = Sharding::kShared,
                                   .bias = experts.bias,
                                   .plain = true});
  // Every tensor rank routes all tokens, and has a part of the router's gradient, so it takes a part of the balance
  // loss.
  const auto parts = static_cast<float>(experts.layers.size() * graph.mesh().size(Group::kTensor));
  return ops::route(graph, router.apply(graph.redistribute(x, Sharding::kShared)),
                    {experts.top_k, experts.normalise, layers.tuning->balance_weight / parts});
}

ValueId apply_experts(const Layers& mixture, ValueId x, ops::Routes routes, const Experts& experts,
                      const ExpertNames& names, ValueId residual) {
  Graph& graph = mixture.graph;
  const int64_t hidden = graph.value(x).cols;
  const int64_t width = experts.intermediate;
  const bool cut = graph.mesh().size(Group::kExpert) == 1;  // By tensor parallelism, if there is any.
  if (cut) graph.share(width, "columns of an expert");
  ops::HeldSlots held =
      ops::send_to_experts(graph, ops::dispatch(graph, graph.redistribute(x, Sharding::kShared), routes), routes);

  const auto project = [&](const char* label, int64_t inputs, const std::vector<Outputs>& outputs, Sharding sharding) {
    held.slots =
        Projection(mixture, {.inputs = inputs, .outputs = outputs, .sharding = sharding, .experts = experts.count})
            .apply(label, held);
    if (!experts.bias) return;
    const TensorInfo biases{mixture.prefix + "experts." + outputs[0].name + "_bias", {experts.count, outputs[0].width}};
    const bool by_columns = cut && sharding == Sharding::kRows;
    held.slots = ops::add_expert_biases(
        graph, held, graph.parameter(biases, {}, by_columns ? Sharding::kColumns : Sharding::kShared));
  };
  project("experts' gate+up", hidden,
          experts.gating.interleaved ? std::vector<Outputs>{{"gate_up_proj", 2 * width}}
                                     : std::vector<Outputs>{{names.gate, width}, {names.up, width}},
          Sharding::kRows);
  if (cut && !experts.bias && !experts.gating.interleaved) {
    // The down projection is linear, so the weights can come before it. Then the backward pass never needs its result.
    held.slots = ops::weighted_glu(graph, held.slots, experts.gating, routes);
    routes.weights = kNoValue;
  } else {
    held.slots = ops::slot_glu(graph, held.slots, experts.gating, held.slots_a_token, cut ? kNoValue : held.counts);
  }
  project("experts' down", width, {{names.down, hidden}}, Sharding::kColumns);
  const ValueId slots = ops::return_from_experts(graph, held, routes);

  if (graph.mesh().size(Group::kTensor) == 1) return ops::combine(graph, slots, routes, residual);
  const ValueId sum = graph.redistribute(ops::combine(graph, slots, routes, kNoValue), Sharding::kReplicated);
  return residual == kNoValue ? sum : ops::add(graph, sum, residual);
}

ValueId expert_mlp(const Layers& mixture, ValueId x, const Experts& experts, const ExpertNames& names,
                   ValueId residual) {
  x = mixture.graph.redistribute(x, Sharding::kShared);
  return apply_experts(mixture, x, route_by(mixture, "gate", x, experts), experts, names, residual);
}

}  // namespace spillway
