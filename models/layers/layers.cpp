#include "models/layers/layers.h"

#include "models/layers/projection.h"
#include "runtime/ops/classic.h"

namespace spillway {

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

ValueId Layers::layer_norm(const std::string& name, ValueId x, float epsilon) const {
  const int64_t width = graph.value(x).cols;
  const ValueId weight = gain(name, width);
  const ValueId bias = graph.parameter({prefix + name + ".bias", {width}}, {});
  return ops::layer_norm(graph, x, weight, bias, epsilon);
}

ValueId Layers::widen(ValueId x, const std::vector<Outputs>& outputs, bool bias, Recompute dropped_at) const {
  for (const Outputs& part : outputs) graph.share(part.width, "outputs of " + part.name);
  return Projection(*this, {graph.value(x).cols, outputs, Sharding::kRows, bias}).apply(x, dropped_at);
}

ValueId Layers::add_back(const std::string& name, ValueId x, bool bias, ValueId residual) const {
  return Projection(*this, {whole_width(graph, x), {{name, graph.value(residual).cols}}, Sharding::kColumns, bias})
      .add_to(residual, x);
}

ValueId Layers::gated_mlp(ValueId x, int64_t width, bool bias, ValueId residual) const {
  const ValueId gate_up = widen(x, {{"gate_proj", width}, {"up_proj", width}}, bias, Recompute::kMlp);
  return add_back("down_proj", ops::swiglu(graph, gate_up), bias, residual);
}

}  // namespace spillway
