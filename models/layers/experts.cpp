#include "models/layers/experts.h"

#include <fmt/core.h>

#include "runtime/ops/experts.h"
#include "runtime/ops/ops.h"

namespace spillway {
namespace {

std::vector<ValueId> declare_experts(const Layers& mixture, int count, const std::vector<const char*>& projections,
                                     const Shape& shape, Sharding sharding) {
  std::vector<TensorInfo> parts;
  for (int expert = 0; expert < count; ++expert) {
    for (const char* projection : projections) {
      parts.push_back({fmt::format("{}experts.{}.{}.weight", mixture.prefix, expert, projection), shape});
    }
  }
  // With expert parallelism a rank holds whole experts. Without it, tensor parallelism cuts each like a dense MLP.
  const bool whole = mixture.graph.mesh().size(Group::kExpert) > 1;
  if (!whole) mixture.graph.share(shape[sharding == Sharding::kRows ? 0 : 1], "columns of an expert");
  return mixture.graph.fused_parameters(parts, {0, mixture.init_deviation},
                                        {sharding, 1, whole ? static_cast<int>(projections.size()) : 0});
}

}  // namespace

ValueId expert_mlp(const Layers& layer, const DecoderConfig& config, ValueId x) {
  Graph& graph = layer.graph;
  const ExpertsConfig& experts = config.experts;
  const bool mixtral = experts.mixtral_names;
  const Layers mixture = layer.within(mixtral ? "block_sparse_moe" : "mlp");
  const ValueId normed =
      graph.redistribute(layer.rms_norm("post_attention_layernorm", x, config.norm_epsilon), Sharding::kShared);

  // Every tensor rank routes all tokens, and has a part of the router's gradient, so it takes a part of the balance
  // loss.
  const int tensor_ranks = graph.mesh().size(Group::kTensor);
  const ValueId router = graph.parameter({mixture.prefix + "gate.weight", {experts.count, config.hidden}},
                                         {0, layer.init_deviation}, Sharding::kShared);
  const ops::Routes routes =
      ops::route(graph, ops::linear(graph, normed, {"router", {router}}),
                 {experts.top_k, experts.normalise,
                  experts.balance_weight / static_cast<float>(experts.layers.size() * tensor_ranks)});

  const std::vector<ValueId> gate_up =
      declare_experts(mixture, experts.count, {mixtral ? "w1" : "gate_proj", mixtral ? "w3" : "up_proj"},
                      {experts.intermediate, config.hidden}, Sharding::kRows);
  const std::vector<ValueId> down = declare_experts(mixture, experts.count, {mixtral ? "w2" : "down_proj"},
                                                    {config.hidden, experts.intermediate}, Sharding::kColumns);
  ops::HeldSlots held = ops::send_to_experts(graph, ops::dispatch(graph, normed, routes), routes);
  held.slots = ops::grouped_linear(graph, held.slots, {"experts' gate+up", gate_up, held.counts, held.slots_a_token});
  held.slots =
      ops::slot_swiglu(graph, held.slots, held.slots_a_token, held.all_counts == kNoValue ? kNoValue : held.counts);
  held.slots = ops::grouped_linear(graph, held.slots, {"experts' down", down, held.counts, held.slots_a_token});
  const ValueId slots = ops::return_from_experts(graph, held, routes);

  if (tensor_ranks == 1) return ops::combine(graph, slots, routes, x);
  return ops::add(graph, graph.redistribute(ops::combine(graph, slots, routes, kNoValue), Sharding::kReplicated), x);
}

}  // namespace spillway
