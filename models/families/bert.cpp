#include <fmt/core.h>

#include "models/families/families.h"
#include "models/hf/classic_keys.h"
#include "models/layers/projection.h"
#include "models/layers/trained_rows.h"
#include "runtime/ops/classic.h"

namespace spillway {
namespace {

constexpr const char* kTiedBias = "cls.predictions.bias";

// Both halves of a layer end this way: the norm comes after the sum.
ValueId output(const Layers& half, const ClassicConfig& config, ValueId x, ValueId residual) {
  const Layers layers = half.within("output");
  const Projection dense(layers, {whole_width(layers.graph, x), {{"dense", config.hidden}}, Sharding::kColumns, true});
  return layers.layer_norm("LayerNorm", dense.add_to(residual, x, config.residual_dropout), config.norm_epsilon);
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

ValueId embed(const Layers& layers, const ClassicConfig& config, ValueId words, const ops::TokenRows& rows) {
  Graph& graph = layers.graph;
  const auto table = [&](const char* name, int64_t rows) {
    return graph.parameter({layers.prefix + name + ".weight", {rows, config.hidden}}, {0, config.init_deviation});
  };
  const ValueId positions = table("position_embeddings", config.positions);
  const ValueId token_types = table("token_type_embeddings", config.token_types);
  ValueId x = ops::add_token_rows(graph, ops::embedding(graph, words, config.padding_id), rows, config.padding_id);
  x = graph.redistribute(x, Sharding::kReplicated);
  x = layers.layer_norm("LayerNorm", ops::add_positions(graph, x, positions, token_types), config.norm_epsilon);
  return ops::dropout(graph, x, {layers.prefix, config.embedding_dropout});
}

void predict(const Layers& head, const ClassicConfig& config, ValueId x, ValueId words, const ops::TokenRows& rows) {
  Graph& graph = head.graph;
  const Layers transform = head.within("transform");
  x = Projection(transform, {config.hidden, {{"dense", config.hidden}}, Sharding::kReplicated, true}).apply(x);
  x = transform.layer_norm("LayerNorm", ops::gelu(graph, x, config.gelu), config.norm_epsilon);
  x = graph.redistribute(x, Sharding::kShared);
  const ValueId bias = graph.parameter({kTiedBias, {config.vocabulary}}, {}, Sharding::kColumns);
  if (config.tied_embeddings) return ops::head_loss(graph, x, words, bias, rows);
  const Projection decoder(head, {.inputs = config.hidden,
                                  .outputs = {{"decoder", config.vocabulary}},
                                  .sharding = Sharding::kRows,
                                  .bias = true,
                                  .plain = true});
  ops::head_loss(graph, x, decoder.tensors().weights[0], decoder.tensors().biases[0],
                 trained_rows(graph, config.tuning.lora, head.prefix + "decoder", config.hidden));
}

ClassicConfig read_sizes(const Json& config) {
  const auto vocabulary = count_or<int64_t>(config["vocab_size"], 30522, kMaxWidth);
  const auto hidden = count_or<int64_t>(config["hidden_size"], 768, kMaxWidth);
  return {.vocabulary = vocabulary,
          .hidden = hidden,
          .intermediate = count_or<int64_t>(config["intermediate_size"], 3072, kMaxWidth),
          .layers = count_or(config["num_hidden_layers"], 12, kMaxCount),
          .heads = heads_dividing(config["num_attention_heads"], hidden),
          .positions = count_or<int64_t>(config["max_position_embeddings"], 512, kMaxWidth),
          .gelu = gelu_or(config["hidden_act"], Gelu::kErf),
          .norm_epsilon = magnitude_or(config["layer_norm_eps"], 1e-12F),
          .init_deviation = magnitude_or(config["initializer_range"], 0.02F),
          .tied_embeddings = !config["tie_word_embeddings"].exists() || is_on(config["tie_word_embeddings"]),
          .embedding_dropout = dropout_rate(config["hidden_dropout_prob"]),
          .residual_dropout = dropout_rate(config["hidden_dropout_prob"]),
          .attention_dropout = dropout_rate(config["attention_probs_dropout_prob"]),
          .token_types = count_or(config["type_vocab_size"], 2, kMaxCount),
          .padding_id = config["pad_token_id"].exists() ? read_padding_id(config["pad_token_id"], vocabulary) : 0};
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
  const Layers model{graph, "bert.", config.init_deviation, &config.tuning};

  graph.begin_block("embedding");
  graph.keep_tokens_whole(true);
  const ValueId words = graph.parameter({"bert.embeddings.word_embeddings.weight", {config.vocabulary, config.hidden}},
                                        {0, config.init_deviation, config.padding_id}, Sharding::kRows);
  const ops::TokenRows rows = trained_rows(graph, config.tuning.lora, "bert.embeddings.word_embeddings", config.hidden);
  ValueId x = embed(model.within("embeddings"), config, words, rows);
  graph.keep_tokens_whole(false);
  x = graph.redistribute(x, Sharding::kReplicated);

  for (int index = 0; index < config.layers; ++index) {
    graph.begin_block(fmt::format("layer {}", index));
    const Layers layer = model.within(fmt::format("encoder.layer.{}", index));
    x = feed_forward(layer, config, self_attention(layer, config, x));
  }

  graph.begin_block("head");
  predict({graph, "cls.predictions.", config.init_deviation, &config.tuning}, config, x, words, rows);
  return graph;
}

ModelConfig families::bert(const Json& config) {
  require_setting(config["add_cross_attention"], false);
  require_setting(config["is_causal"], false);
  require_setting(config["is_decoder"], false);
  if (const Json type = config["position_embedding_type"]; type.is_set() && type.text() != "absolute") {
    type.reject("only absolute positions are implemented");
  }
  const ClassicConfig sizes = read_sizes(config);
  return {.architecture = "BertForMaskedLM",
          .vocabulary = sizes.vocabulary,
          .max_positions = sizes.positions,
          .learned_positions = true,
          .masked_lm = true,
          .takes_adapters = true,
          .names = {.body = "bert.",
                    .embedding = "bert.embeddings.word_embeddings",
                    .head = "cls.predictions.decoder",
                    .tied = sizes.tied_embeddings,
                    .tied_biases = {{kTiedBias, "cls.predictions.decoder.bias"}},
                    .renamings = {{"LayerNorm.weight", "LayerNorm.gamma"}, {"LayerNorm.bias", "LayerNorm.beta"}}},
          .graph = [sizes](GraphOptions options, const FineTuning& tuning) {
            ClassicConfig tuned = sizes;
            tuned.tuning = tuning;
            return bert_graph(tuned, std::move(options));
          }};
}

}  // namespace spillway
