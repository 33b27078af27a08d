#include <fmt/core.h>

#include "models/families/classic.h"
#include "models/layers/classic_layers.h"
#include "runtime/ops/classic.h"

namespace spillway {
namespace {

constexpr const char* kTiedBias = "cls.predictions.bias";

// Both halves of a layer end this way: the norm comes after the sum.
ValueId output(const Layers& half, const ClassicConfig& config, ValueId x, ValueId residual) {
  const Layers layers = half.within("output");
  const int64_t inputs = whole_width(layers.graph, x);
  const ValueId sum =
      add_back_with_dropout(layers, declare_dense(layers, "dense", inputs, config.hidden, Sharding::kColumns, false), x,
                            config.residual_dropout, residual);
  return layer_norm(layers, "LayerNorm", sum, config.norm_epsilon);
}

ValueId self_attention(const Layers& layer, const ClassicConfig& config, ValueId x) {
  const Layers attention = layer.within("attention");
  const ValueId qkv = attention.within("self").widen(
      x, {{"query", config.hidden}, {"key", config.hidden}, {"value", config.hidden}}, true, Recompute::kProjections);
  const ValueId mixed = ops::attention(layer.graph, qkv, layer.share_of(config.attention(false)),
                                       {attention.prefix, config.attention_dropout});
  return output(attention, config, mixed, x);
}

ValueId feed_forward(const Layers& layer, const ClassicConfig& config, ValueId x) {
  const ValueId wide = layer.widen(x, {{"intermediate.dense", config.intermediate}}, true, Recompute::kMlp);
  return output(layer, config, ops::gelu(layer.graph, wide, config.gelu), x);
}

ValueId embed(const Layers& layers, const ClassicConfig& config, ValueId words) {
  Graph& graph = layers.graph;
  const auto table = [&](const char* name, int64_t rows) {
    return graph.parameter({layers.prefix + name + ".weight", {rows, config.hidden}}, {0, config.init_deviation});
  };
  const ValueId positions = table("position_embeddings", config.positions);
  const ValueId token_types = table("token_type_embeddings", config.token_types);
  ValueId x = graph.redistribute(ops::embedding(graph, words, config.padding_id), Sharding::kReplicated);
  x = layer_norm(layers, "LayerNorm", ops::add_positions(graph, x, positions, token_types), config.norm_epsilon);
  return ops::dropout(graph, x, {layers.prefix, config.embedding_dropout});
}

void predict(const Layers& head, const ClassicConfig& config, ValueId x, ValueId words) {
  Graph& graph = head.graph;
  const Layers transform = head.within("transform");
  x = ops::linear(graph, x,
                  declare_dense(transform, "dense", config.hidden, config.hidden, Sharding::kReplicated, false));
  x = layer_norm(transform, "LayerNorm", ops::gelu(graph, x, config.gelu), config.norm_epsilon);
  x = graph.redistribute(x, Sharding::kShared);
  const ValueId bias = graph.parameter({kTiedBias, {config.vocabulary}}, {}, Sharding::kColumns);
  if (config.tied_embeddings) return ops::head_loss(graph, x, words, bias);
  const ops::Linear decoder = declare_dense(head, "decoder", config.hidden, config.vocabulary, Sharding::kRows, false);
  ops::head_loss(graph, x, decoder.weights[0], decoder.biases[0]);
}

}  // namespace

Graph bert_graph(const ClassicConfig& config, GraphOptions options) {
  options.masked_lm = true;
  // An untied decoder has a bias of its own. transformers still wants the other in a folder, so it is carried along.
  if (!config.tied_embeddings) {
    options.is_frozen = [given = options.is_frozen](const std::string& name) {
      return name == kTiedBias || (given && given(name));
    };
  }
  Graph graph(std::move(options));
  const Layers model{graph, "bert.", config.init_deviation};

  graph.begin_block("embedding");
  graph.keep_tokens_whole(true);
  const ValueId words = graph.parameter({"bert.embeddings.word_embeddings.weight", {config.vocabulary, config.hidden}},
                                        {0, config.init_deviation, config.padding_id}, Sharding::kRows);
  ValueId x = embed(model.within("embeddings"), config, words);
  graph.keep_tokens_whole(false);
  x = graph.redistribute(x, Sharding::kReplicated);

  for (int index = 0; index < config.layers; ++index) {
    graph.begin_block(fmt::format("layer {}", index));
    const Layers layer = model.within(fmt::format("encoder.layer.{}", index));
    x = feed_forward(layer, config, self_attention(layer, config, x));
  }

  graph.begin_block("head");
  predict({graph, "cls.predictions.", config.init_deviation}, config, x, words);
  return graph;
}

}  // namespace spillway
