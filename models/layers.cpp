#include "models/layers.h"

#include <utility>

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
  return ops::linear(graph, graph.redistribute(x, Sharding::kShared), linear);
}

ValueId Layers::add_back(const std::string& name, ValueId x, bool bias, ValueId residual) const {
  ops::Linear linear =
      declare_linear(*this, whole_width(graph, x), {{name, graph.value(residual).cols}}, bias, Sharding::kColumns);
  return row_parallel(graph, x, linear, residual);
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
