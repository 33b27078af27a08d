#include <fmt/core.h>

#include <cmath>

#include "models/families/classic.h"
#include "models/layers/classic_layers.h"
#include "runtime/ops/classic.h"

namespace spillway {
namespace {

// transformers' Conv1D, whose weight is stored transposed.
ValueId widen(const Layers& layers, const std::string& name, ValueId x, int64_t width, int segments,
              Recompute dropped_at) {
  layers.graph.share(width, "outputs of " + name);
  ops::Linear linear =
      declare_dense(layers, name, layers.graph.value(x).cols, segments * width, Sharding::kRows, true, segments);
  linear.dropped_at = dropped_at;
  return ops::linear(layers.graph, layers.graph.redistribute(x, Sharding::kShared), linear);
}

// Projections into the residual start smaller, the more of them add up.
ValueId add_back(Layers layers, const ClassicConfig& config, ValueId x, ValueId residual) {
  layers.init_deviation /= std::sqrt(2 * static_cast<float>(config.layers));
  const int64_t inputs = whole_width(layers.graph, x);
  return add_back_with_dropout(layers, declare_dense(layers, "c_proj", inputs, config.hidden, Sharding::kColumns, true),
                               x, config.residual_dropout, residual);
}

ValueId self_attention(const Layers& layer, const ClassicConfig& config, ValueId x) {
  const Layers attention = layer.within("attn");
  const AttentionShape shape = layer.share_of(config.attention(true));
  const ValueId normed = layer_norm(layer, "ln_1", x, config.norm_epsilon);
  const ValueId qkv = widen(attention, "c_attn", normed, config.hidden, 3, Recompute::kProjections);
  const ValueId mixed = ops::attention(layer.graph, qkv, shape, {attention.prefix, config.attention_dropout});
  return add_back(attention, config, mixed, x);
}

ValueId feed_forward(const Layers& layer, const ClassicConfig& config, ValueId x) {
  const Layers mlp = layer.within("mlp");
  const ValueId normed = layer_norm(layer, "ln_2", x, config.norm_epsilon);
  const ValueId wide = widen(mlp, "c_fc", normed, config.intermediate, 1, Recompute::kMlp);
  return add_back(mlp, config, ops::gelu(layer.graph, wide, config.gelu), x);
}

}  // namespace

Graph gpt2_graph(const ClassicConfig& config, GraphOptions options) {
  Graph graph(std::move(options));
  const Layers model{graph, "transformer.", config.init_deviation};
  const Initializer normal{0, config.init_deviation};
  const Shape table_shape = {config.vocabulary, config.hidden};

  graph.begin_block("embedding");
  graph.keep_tokens_whole(true);
  const ValueId table = graph.parameter({"transformer.wte.weight", table_shape}, normal, Sharding::kRows);
  const ValueId positions = graph.parameter({"transformer.wpe.weight", {config.positions, config.hidden}}, normal);
  ValueId x = graph.redistribute(ops::embedding(graph, table), Sharding::kReplicated);
  x = ops::dropout(graph, ops::add_positions(graph, x, positions), {model.prefix, config.embedding_dropout});
  graph.keep_tokens_whole(false);
  x = graph.redistribute(x, Sharding::kReplicated);

  for (int index = 0; index < config.layers; ++index) {
    graph.begin_block(fmt::format("layer {}", index));
    const Layers layer = model.within(fmt::format("h.{}", index));
    x = feed_forward(layer, config, self_attention(layer, config, x));
  }

  graph.begin_block("head");
  x = graph.redistribute(layer_norm(model, "ln_f", x, config.norm_epsilon), Sharding::kShared);
  ops::head_loss(
      graph, x,
      config.tied_embeddings ? table : graph.parameter({"lm_head.weight", table_shape}, normal, Sharding::kRows));
  return graph;
}

}  // namespace spillway
