#include "models/layers/experts.h"

#include <optional>

#include "models/adapters/targets.h"
#include "models/layers/projection.h"
#include "runtime/ops/expert_mlp.h"

namespace spillway {
namespace {

constexpr const char* kGateUp = "experts' gate+up";
constexpr const char* kDown = "experts' down";

// Tensors are declared in the order of their use, which is part of a model's fingerprint.
class ExpertLayer {
 public:
  ExpertLayer(const Layers& mixture, int64_t hidden, const Experts& experts, const ExpertNames& names)
      : mixture_(mixture),
        graph_(mixture.graph),
        experts_(experts),
        cut_(graph_.mesh().size(Group::kExpert) == 1),
        gate_up_{
            .inputs = hidden,
            .outputs = experts.gating.interleaved
                           ? std::vector<Outputs>{{"gate_up_proj", 2 * experts.intermediate}}
                           : std::vector<Outputs>{{names.gate, experts.intermediate}, {names.up, experts.intermediate}},
            .sharding = Sharding::kRows,
            .experts = experts.count},
        down_{.inputs = experts.intermediate,
              .outputs = {{names.down, hidden}},
              .sharding = Sharding::kColumns,
              .experts = experts.count} {
    if (cut_) graph_.share(experts.intermediate, "columns of an expert");
  }

  // The residual plus this rank's part of the result.
  ValueId apply(ValueId x, ops::Routes routes, ValueId residual) const {
    const Projection gate_up(mixture_, gate_up_);
    std::optional<Projection> down;
    if (cut_ && !experts_.bias && !is_adapted(kExpertsGateUp) && !is_adapted(kExpertsDown)) {
      const ops::HeldSlots own{.counts = routes.counts, .slots_a_token = routes.top_k};
      const ops::ExpertMlp mlp{gate_up.grouped(kGateUp, own), down.emplace(mixture_, down_).grouped(kDown, own),
                               experts_.gating};
      if (ops::fuses(graph_, mlp)) return ops::fused_expert_mlp(graph_, x, routes, mlp, residual);
    }

    ops::HeldSlots held = ops::send_to_experts(graph_, ops::dispatch(graph_, x, routes), routes);
    held.slots = gate_up.apply(kGateUp, held);
    add_biases(held, gate_up_);
    if (cut_ && !experts_.bias && !experts_.gating.interleaved) {
      // The down projection is linear, so the weights can come before it. Then the backward pass never needs its
      // result.
      held.slots = ops::weighted_glu(graph_, held.slots, experts_.gating, routes);
      routes.weights = kNoValue;
    } else {
      held.slots =
          ops::slot_glu(graph_, held.slots, experts_.gating, held.slots_a_token, cut_ ? kNoValue : held.counts);
    }
    held.slots = (down ? *down : down.emplace(mixture_, down_)).apply(kDown, held);
    add_biases(held, down_);
    return ops::combine(graph_, ops::return_from_experts(graph_, held, routes), routes, residual);
  }

 private:
  bool is_adapted(const char* name) const {
    return mixture_.tuning->lora.adapter_of(mixture_.prefix + name).has_value();
  }

  void add_biases(ops::HeldSlots& held, const Projection::Form& form) const {
    if (!experts_.bias) return;
    const Outputs& outputs = form.outputs[0];
    const TensorInfo biases{mixture_.prefix + "experts." + outputs.name + "_bias", {experts_.count, outputs.width}};
    const bool by_columns = cut_ && form.sharding == Sharding::kRows;
    held.slots = ops::add_expert_biases(
        graph_, held, graph_.parameter(biases, {}, by_columns ? Sharding::kColumns : Sharding::kShared));
  }

  const Layers& mixture_;
  Graph& graph_;
  const Experts& experts_;
  bool cut_;  // By tensor parallelism, if there is any.
  Projection::Form gate_up_, down_;
};

}  // namespace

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
  const ExpertLayer layer(mixture, graph.value(x).cols, experts, names);
  x = graph.redistribute(x, Sharding::kShared);
  if (graph.mesh().size(Group::kTensor) == 1) return layer.apply(x, routes, residual);
  const ValueId sum = graph.redistribute(layer.apply(x, routes, kNoValue), Sharding::kReplicated);
  return residual == kNoValue ? sum : ops::add(graph, sum, residual);
}

ValueId expert_mlp(const Layers& mixture, ValueId x, const Experts& experts, const ExpertNames& names,
                   ValueId residual) {
  x = mixture.graph.redistribute(x, Sharding::kShared);
  return apply_experts(mixture, x, route_by(mixture, "gate", x, experts), experts, names, residual);
}

}  // namespace spillway
