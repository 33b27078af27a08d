#include "models/layers/projection.h"
#include "runtime/ops/lora.h"

namespace spillway {

// The last node has made `product`, on one tensor rank. All the A's share one product.
ValueId Projection::adapt(ValueId x, ValueId product) const {
  if (layers_.tuning == nullptr) return product;
  Graph& graph = layers_.graph;
  const Lora& lora = layers_.tuning->lora;
  const Recompute dropped_at = graph.nodes().back().dropped_at;
  std::vector<TensorInfo> downs;
  std::vector<ops::LowRankTerm> terms;
  int64_t column = 0;
  for (const Outputs& part : form_.outputs) {
    if (const std::string name = layers_.prefix + part.name; lora.adapter_of(name)) {
      downs.push_back({name + kLoraA, {lora.rank, form_.inputs}});
      terms.push_back({graph.parameter({name + kLoraB, {part.width, lora.rank}}, {}), column});
    }
    column += part.width;
  }
  if (terms.empty()) return product;
  const ValueId down = ops::linear(graph, x, {"lora_A", graph.fused_parameters(downs, {}, {})});
  const auto scale = static_cast<float>(lora.alpha / static_cast<double>(lora.rank));
  return ops::add_low_rank(graph, product, down, terms, scale, dropped_at);
}

}  // namespace spillway
