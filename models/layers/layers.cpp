#include "models/layers/layers.h"

#include "models/layers/projection.h"
#include "runtime/ops/classic.h"

namespace spillway {

AttentionShape Layers::share_of(AttentionShape whole) const {
  whole.kv_heads = static_cast<int>(graph.share(whole.kv_heads, "key and value heads"));
  whole.heads = static_cast<int>(graph.share(whole.heads, "heads"));
  return whole;
}

ValueId Layers::gain(const std::string& name, int64_t width, Sharding sharding, float offset) const {
  return graph.parameter({prefix + name + ".weight", {width}}, {.mean = 1 - offset}, sharding);
}

ValueId Layers::rms_norm(const std::string& name, ValueId x, float epsilon, const ops::NormTerms& terms) const {
  return ops::rms_norm(graph, x, gain(name, graph.value(x).cols, Sharding::kReplicated, terms.offset), epsilon, terms);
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

ValueId Layers::narrow(const std::string& name, ValueId x, int64_t width, bool bias) const {
  return Projection(*this, {whole_width(graph, x), {{name, width}}, Sharding::kColumns, bias}).add_to(kNoValue, x);
}

ValueId Layers::gated(ValueId x, int64_t width, bool bias, const Gating& gating) const {
  return ops::glu(graph, widen(x, {{"gate_proj", width}, {"up_proj", width}}, bias, Recompute::kMlp), gating);
}

ValueId Layers::gated_mlp(ValueId x, int64_t width, bool bias, ValueId residual, const Gating& gating) const {
  const ValueId middle = gated(x, width, bias, gating);
  return residual == kNoValue ? narrow("down_proj", middle, graph.value(x).cols, bias)
                              : add_back("down_proj", middle, bias, residual);
}

}  // namespace spillway
