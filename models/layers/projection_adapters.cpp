// A column-parallel projection cuts B like its weight and a row-parallel one cuts A. The other matrix is shared, so an
// adapter adds no exchange of activations: its term joins the product before that is summed over the ranks.

#include "models/adapters/targets.h"
#include "models/layers/projection.h"
#include "runtime/ops/lora.h"
#include "runtime/ops/slot_sums.h"

namespace spillway {
namespace {

Sharding of_down(Sharding weight) { return weight == Sharding::kRows ? Sharding::kShared : weight; }
Sharding of_up(Sharding weight) { return weight == Sharding::kColumns ? Sharding::kShared : weight; }

}  // namespace

// The last node has made `product` from x. Without dropout, all the A's share one product.
ValueId Projection::adapt(ValueId x, ValueId product) const {
  if (layers_.tuning == nullptr) return product;
  Graph& graph = layers_.graph;
  const Lora& lora = layers_.tuning->lora;
  const Recompute dropped_at = graph.nodes().back().dropped_at;
  const int64_t ranks = form_.sharding == Sharding::kRows ? graph.mesh().size(Group::kTensor) : 1;
  std::vector<TensorInfo> downs;
  std::vector<ops::LowRankTerm> terms;
  int64_t column = 0;
  for (const Outputs& part : form_.outputs) {
    const std::string name = layers_.prefix + part.name;
    if (const std::optional<LowRank> adapter = lora.adapter_of(name)) {
      Split split(of_up(form_.sharding));
      split.row_segments = {form_.segments > 1 ? std::vector<int64_t>(form_.segments, part.width / form_.segments)
                                               : part.segments};
      downs.push_back({name + kLoraA, {adapter->rank, form_.inputs}});
      terms.push_back(
          {graph.parameter({name + kLoraB, {part.width, adapter->rank}}, {}, split), column, adapter->scale});
    }
    column += part.width / ranks;
  }
  if (terms.empty()) return product;
  if (lora.dropout == 0) {
    const ValueId down = ops::linear(graph, x, {"lora_A", graph.fused_parameters(downs, {}, of_down(form_.sharding))});
    return ops::add_low_rank(graph, product, down, terms, dropped_at);
  }
  std::vector<ValueId> weights;
  std::vector<ops::DropoutSite> sites;
  for (const TensorInfo& tensor : downs) {
    weights.push_back(graph.parameter(tensor, {}, of_down(form_.sharding)));
    sites.emplace_back(tensor.name, static_cast<float>(lora.dropout));
  }
  return ops::add_low_rank(graph, product, ops::down_after_dropout(graph, x, weights, sites), terms, dropped_at);
}

// As in PEFT, an expert's gate and up share one A.
ValueId Projection::adapt(const ops::HeldSlots& held, const std::function<ValueId()>& multiply) const {
  const std::string name = layers_.prefix + (form_.sharding == Sharding::kRows ? kExpertsGateUp : kExpertsDown);
  const std::optional<LowRank> adapter = layers_.tuning->lora.adapter_of(name);
  if (!adapter) return multiply();
  Graph& graph = layers_.graph;
  const ValueId input = ops::share_slots(graph, held);
  const ValueId product = multiply();
  const Recompute dropped_at = graph.nodes().back().dropped_at;
  std::vector<int64_t> widths;
  int64_t width = 0;
  for (const Outputs& part : form_.outputs) width += widths.emplace_back(part.width);
  const auto apply = [&](const char* suffix, const Shape& shape, Sharding sharding, ValueId slots) {
    std::vector<TensorInfo> tensors;
    for (int expert = 0; expert < form_.experts; ++expert)
      tensors.push_back({expert_stem(name, expert) + suffix, shape});
    Split split(sharding, 1, graph.mesh().size(Group::kExpert) > 1 ? 1 : 0);
    split.row_segments.assign(tensors.size(), widths);
    return ops::grouped_linear(
        graph, slots, {"experts' lora", graph.fused_parameters(tensors, {}, split), held.counts, held.slots_a_token});
  };
  const ValueId down = apply(kLoraA, {adapter->rank, form_.inputs}, of_down(form_.sharding), input);
  const ValueId term =
      apply(kLoraB, {width, adapter->rank}, of_up(form_.sharding), ops::scale_slots(graph, held, down, adapter->scale));
  return ops::add_to_slots(graph, held, product, term, dropped_at);
}

}  // namespace spillway
