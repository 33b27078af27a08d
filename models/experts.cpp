#include "models/experts.h"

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
  return mixture.graph.fused_parameters(parts, {0, mixture.init_deviation}, sharding);
}

}  // namespace

ValueId expert_mlp(const Layers& layer, const DecoderConfig& config, ValueId x) {
  Graph& graph = layer.graph;
  const ExpertsConfig& experts = config.experts;
  const bool mixtral = experts.mixtral_names;
  const Layers mixture = layer.within(mixtral ? "block_sparse_moe" : "mlp");
  const ValueId normed = layer.rms_norm("post_attention_layernorm", x, config.norm_epsilon);

  const ValueId router =
      graph.parameter({mixture.prefix + "gate.weight", {experts.count, config.hidden}}, {0, layer.init_deviation});
  ops::Routes routes = ops::route(
      graph, ops::linear(graph, normed, {"router", {router}}),
      {experts.top_k, experts.normalise, experts.balance_weight / static_cast<float>(experts.layers.size())});

  ValueId slots = ops::dispatch(graph, graph.redistribute(normed, Sharding::kShared), routes);
  const std::vector<ValueId> gate_up =
      declare_experts(mixture, experts.count, {mixtral ? "w1" : "gate_proj", mixtral ? "w3" : "up_proj"},
                      {experts.intermediate, config.hidden}, Sharding::kRows);
  slots = ops::grouped_linear(graph, slots, {"experts' gate+up", gate_up, routes.counts, routes.top_k});
  slots = ops::slot_swiglu(graph, slots, routes.top_k);
  const std::vector<ValueId> down = declare_experts(mixture, experts.count, {mixtral ? "w2" : "down_proj"},
                                                    {config.hidden, experts.intermediate}, Sharding::kColumns);
  slots = ops::grouped_linear(graph, slots, {"experts' down", down, routes.counts, routes.top_k});

  routes.weights = graph.redistribute(routes.weights, Sharding::kShared);
  return graph.redistribute(ops::combine(graph, slots, routes, x), Sharding::kReplicated);
}

}  // namespace spillway
