#include "models/layers.h"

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

ValueId Layers::gain(const std::string& name, int64_t width, Sharding sharding) const {
  return graph.parameter({prefix + name + ".weight", {width}}, {.mean = 1}, sharding);
}

ValueId Layers::rms_norm(const std::string& name, ValueId x, float epsilon) const {
  return ops::rms_norm(graph, x, gain(name, graph.value(x).cols), epsilon);
}

ValueId Layers::widen(ValueId x, const std::vector<Projection>& projections, bool bias, Recompute dropped_at) const {
  ops::Linear linear = declare_linear(*this, graph.value(x).cols, projections, bias, Sharding::kRows);
  linear.dropped_at = dropped_at;
  return ops::linear(graph, graph.redistribute(x, Sharding::kShared), linear);
}

ValueId Layers::add_back(const std::string& name, ValueId x, bool bias, ValueId residual) const {
  ops::Linear linear =
      declare_linear(*this, graph.value(x).cols, {{name, graph.value(residual).cols}}, bias, Sharding::kColumns);
  linear.residual = residual;
  return graph.redistribute(ops::linear(graph, x, linear), Sharding::kReplicated);
}

}  // namespace spillway
