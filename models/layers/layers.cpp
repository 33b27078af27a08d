#include "models/layers/layers.h"

#include <utility>

#include "runtime/ops/lora.h"
#include "runtime/ops/ops.h"

namespace spillway {
namespace {

ops::Linear declare_linear(const Layers& layers, int64_t inputs, const std::vector<Projection>& projections, bool bias,
                           Sharding sharding) {
  std::vector<TensorInfo> weights;
  std::vector<TensorInfo> biases;
  ops::Linear linear;
  for (const Projection& projection : projections) {
    weights.push_back({layers.prefix + projection.name + ".weight", {projection.width, inputs}});
    if (bias) biases.push_back({layers.prefix + projection.name + ".bias", {projection.width}});
    linear.name += (linear.name.empty() ? "" : "+") + projection.name;
  }
  linear.weights = layers.graph.fused_parameters(weights, {0, layers.init_deviation}, sharding);
  linear.biases = layers.graph.fused_parameters(
      biases, {}, sharding == Sharding::kRows ? Sharding::kColumns : Sharding::kReplicated);
  return linear;
}

// Adds the adapters, if any, of the projections of `x` that the last node has made. All their A's share one product.
ValueId adapt(const Layers& layers, ValueId x, const std::vector<Projection>& projections, ValueId product) {
  if (layers.lora == nullptr) return product;
  Graph& graph = layers.graph;
  const Lora& lora = *layers.lora;
  const Recompute dropped_at = graph.nodes().back().dropped_at;
  std::vector<TensorInfo> downs;
  std::vector<ops::LowRankTerm> terms;
  int64_t column = 0;
  for (const Projection& projection : projections) {
    if (const std::string name = layers.prefix + projection.name; lora.adapts(name)) {
      downs.push_back({name + kLoraA, {lora.rank, graph.value(x).cols}});
      terms.push_back({graph.parameter({name + kLoraB, {projection.width, lora.rank}}, {}), column});
    }
    column += projection.width;
  }
  if (terms.empty()) return product;
  const ValueId down = ops::linear(graph, x, {"lora_A", graph.fused_parameters(downs, {}, {})});
  const auto scale = static_cast<float>(lora.alpha / static_cast<double>(lora.rank));
  return ops::add_low_rank(graph, product, down, terms, scale, dropped_at);
}

}  // namespace

AttentionShape Layers::share_of(AttentionShape whole) const {
  whole.kv_heads = static_cast<int>(graph.share(whole.kv_heads, "key and value heads"));
  whole.heads = static_cast<int>(graph.share(whole.heads, "heads"));
  return whole;
}

ValueId Layers::gain(const std::string& name, int64_t width, Sharding sharding) const {
  return graph.parameter({prefix + name + ".weight", {width}}, {.mean = 1}, sharding);
}

ValueId Layers::rms_norm(const std::string& name, ValueId x, float epsilon) const {
  return ops::rms_norm(graph, x, gain(name, graph.value(x).cols), epsilon);
}

ValueId Layers::widen(ValueId x, const std::vector<Projection>& projections, bool bias, Recompute dropped_at) const {
  for (const Projection& projection : projections) graph.share(projection.width, "outputs of " + projection.name);
  ops::Linear linear = declare_linear(*this, graph.value(x).cols, projections, bias, Sharding::kRows);
  linear.dropped_at = dropped_at;
  return adapt(*this, x, projections, ops::linear(graph, graph.redistribute(x, Sharding::kShared), linear));
}

ValueId Layers::add_back(const std::string& name, ValueId x, bool bias, ValueId residual) const {
  const std::vector<Projection> projections = {{name, graph.value(residual).cols}};
  const ops::Linear linear = declare_linear(*this, whole_width(graph, x), projections, bias, Sharding::kColumns);
  return adapt(*this, x, projections, row_parallel(graph, x, linear, residual));
}

ValueId row_parallel(Graph& graph, ValueId x, ops::Linear linear, ValueId residual) {
  if (graph.mesh().size(Group::kTensor) == 1) {
    linear.residual = residual;
    return ops::linear(graph, x, linear);
  }
  // The bias and the residual count once, so they wait for the sum over the ranks.
  const std::vector<ValueId> biases = std::exchange(linear.biases, {});
  ValueId sum = graph.redistribute(ops::linear(graph, x, linear), Sharding::kReplicated);
  if (!biases.empty()) sum = ops::add_bias(graph, sum, biases.front());
  return residual == kNoValue ? sum : ops::add(graph, sum, residual);
}

}  // namespace spillway
