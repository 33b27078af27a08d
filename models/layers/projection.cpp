#include "models/layers/projection.h"

#include <fmt/core.h>

#include <utility>

namespace spillway {
namespace {

// For the block that is being built. The first layer's results outweigh the embedding, so their errors would reach all
// later layers undamped: with that layer wide, the gradients of a new model are half as far from exact.
bool may_take_fp8(const Graph& graph) { return graph.blocks().size() > 2 && graph.blocks().back() != "head"; }

}  // namespace

Projection::Projection(Layers layers, Form form) : layers_(std::move(layers)), form_(std::move(form)) {
  if (form_.experts > 0) {
    declare_experts();
  } else {
    declare_dense();
  }
}

void Projection::declare_dense() {
  std::vector<TensorInfo> weights;
  std::vector<TensorInfo> biases;
  Split split{form_.transposed ? ops::transposed(form_.sharding) : form_.sharding, form_.segments};
  split.decoded = !form_.transposed && !form_.plain;
  for (const auto& [name, width, segments] : form_.outputs) {
    split.row_segments.push_back(segments);
    const Shape shape = form_.transposed ? Shape{form_.inputs, width} : Shape{width, form_.inputs};
    weights.push_back({layers_.prefix + name + ".weight", shape});
    if (form_.bias) biases.push_back({layers_.prefix + name + ".bias", {width}});
    linear_.name += (linear_.name.empty() ? "" : "+") + name;
  }
  Sharding of_biases = form_.sharding == Sharding::kShared ? Sharding::kShared : Sharding::kReplicated;
  if (form_.sharding == Sharding::kRows) of_biases = Sharding::kColumns;
  linear_.weights = layers_.graph.fused_parameters(weights, {0, layers_.init_deviation}, split);
  linear_.biases = layers_.graph.fused_parameters(biases, {}, {of_biases, form_.segments});
  linear_.transposed = form_.transposed;
  linear_.allows_fp8 = !form_.plain && may_take_fp8(layers_.graph);
}

void Projection::declare_experts() {
  Graph& graph = layers_.graph;
  std::vector<TensorInfo> weights;
  for (int expert = 0; expert < form_.experts; ++expert) {
    for (const auto& [name, width, segments] : form_.outputs) {
      weights.push_back({fmt::format("{}experts.{}.{}.weight", layers_.prefix, expert, name), {width, form_.inputs}});
    }
  }
  // With expert parallelism a rank holds whole experts. Without it, tensor parallelism cuts each like a dense MLP.
  const bool whole = graph.mesh().size(Group::kExpert) > 1;
  if (!whole) graph.share(weights.front().shape[form_.sharding == Sharding::kRows ? 0 : 1], "columns of an expert");
  Split split{form_.sharding, 1, whole ? static_cast<int>(form_.outputs.size()) : 0};
  split.decoded = true;
  linear_.weights = graph.fused_parameters(weights, {0, layers_.init_deviation}, split);
}

ValueId Projection::apply(ValueId x, Recompute dropped_at) const {
  Graph& graph = layers_.graph;
  ops::Linear linear = linear_;
  linear.dropped_at = dropped_at;
  const ValueId input = form_.sharding == Sharding::kRows ? graph.redistribute(x, Sharding::kShared) : x;
  return adapt(input, ops::linear(graph, input, linear));
}

ValueId Projection::add_to(ValueId residual, ValueId x, float dropout) const {
  const ValueId out = summed_over_ranks(x, dropout == 0 ? residual : kNoValue);
  return dropout == 0 ? out : ops::dropout(layers_.graph, out, {layers_.prefix + linear_.name, dropout}, residual);
}

ValueId Projection::apply(const std::string& name, const ops::HeldSlots& held) const {
  return adapt(held, [&] { return ops::grouped_linear(layers_.graph, held.slots, grouped(name, held)); });
}

ops::GroupedLinear Projection::grouped(const std::string& name, const ops::HeldSlots& held) const {
  return {name, linear_.weights, held.counts, held.slots_a_token, may_take_fp8(layers_.graph)};
}

ValueId Projection::summed_over_ranks(ValueId x, ValueId residual) const {
  Graph& graph = layers_.graph;
  ops::Linear linear = linear_;
  if (graph.mesh().size(Group::kTensor) == 1) {
    linear.residual = residual;
    return adapt(x, ops::linear(graph, x, linear));
  }
  // The bias and the residual count once, so they wait for the sum over the ranks.
  const std::vector<ValueId> biases = std::exchange(linear.biases, {});
  ValueId sum = graph.redistribute(adapt(x, ops::linear(graph, x, linear)), Sharding::kReplicated);
  if (!biases.empty()) sum = ops::add_bias(graph, sum, biases.front());
  return residual == kNoValue ? sum : ops::add(graph, sum, residual);
}

}  // namespace spillway
