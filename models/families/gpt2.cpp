#include <fmt/core.h>

#include <cmath>

#include "models/families/families.h"
#include "models/hf/classic_keys.h"
#include "models/layers/projection.h"
#include "models/layers/trained_rows.h"
#include "runtime/ops/classic.h"

namespace spillway {
namespace {

// transformers' Conv1D, whose weight is stored transposed.
ValueId widen(const Layers& layers, const std::string& name, ValueId x, int64_t width, int segments,
              Recompute dropped_at) {
  layers.graph.share(width, "outputs of " + name);
  const Projection projection(layers, {.inputs = layers.graph.value(x).cols,
                                       .outputs = {{name, segments * width}},
                                       .sharding = Sharding::kRows,
                                       .bias = true,
                                       .transposed = true,
                                       .segments = segments});
  return projection.apply(x, dropped_at);
}

// Projections into the residual start smaller, the more of them add up.
ValueId add_back(Layers layers, const ClassicConfig& config, ValueId x, ValueId residual) {
  layers.init_deviation /= std::sqrt(2 * static_cast<float>(config.layers));
  const Projection projection(layers, {.inputs = whole_width(layers.graph, x),
                                       .outputs = {{"c_proj", config.hidden}},
                                       .sharding = Sharding::kColumns,
                                       .bias = true,
                                       .transposed = true});
  return projection.add_to(residual, x, config.residual_dropout);
}

ValueId self_attention(const Layers& layer, const ClassicConfig& config, ValueId x) {
  const Layers attention = layer.within("attn");
  const AttentionShape shape = layer.share_of(config.attention(true));
  const ValueId normed = layer.layer_norm("ln_1", x, config.norm_epsilon);
  const ValueId qkv = widen(attention, "c_attn", normed, config.hidden, 3, Recompute::kProjections);
  const ValueId mixed = ops::attention(layer.graph, qkv, shape, {attention.prefix, config.attention_dropout});
  return add_back(attention, config, mixed, x);
}

ValueId feed_forward(const Layers& layer, const ClassicConfig& config, ValueId x) {
  const Layers mlp = layer.within("mlp");
  const ValueId normed = layer.layer_norm("ln_2", x, config.norm_epsilon);
  const ValueId wide = widen(mlp, "c_fc", normed, config.intermediate, 1, Recompute::kMlp);
  return add_back(mlp, config, ops::gelu(layer.graph, wide, config.gelu), x);
}

ClassicConfig read_sizes(const Json& config) {
  const auto hidden = count_or<int64_t>(aliased(config, "n_embd", "hidden_size"), 768, kMaxWidth);
  return {.vocabulary = count_or<int64_t>(config["vocab_size"], 50257, kMaxWidth),
          .hidden = hidden,
          .intermediate = config["n_inner"].is_set() ? config["n_inner"].integer(1, kMaxWidth) : 4 * hidden,
          .layers = count_or(aliased(config, "n_layer", "num_hidden_layers"), 12, kMaxCount),
          .heads = heads_dividing(aliased(config, "n_head", "num_attention_heads"), hidden),
          .positions = count_or<int64_t>(aliased(config, "n_positions", "max_position_embeddings"), 1024, kMaxWidth),
          .gelu = gelu_or(config["activation_function"], Gelu::kTanh),
          .norm_epsilon = magnitude_or(config["layer_norm_epsilon"], 1e-5F),
          .init_deviation = magnitude_or(config["initializer_range"], 0.02F),
          .tied_embeddings = !config["tie_word_embeddings"].exists() || is_on(config["tie_word_embeddings"]),
          .embedding_dropout = dropout_rate(config["embd_pdrop"]),
          .residual_dropout = dropout_rate(config["resid_pdrop"]),
          .attention_dropout = dropout_rate(config["attn_pdrop"])};
}

}  // namespace

Graph gpt2_graph(const ClassicConfig& config, GraphOptions options) {
  Graph graph(std::move(options));
  const Layers model{graph, "transformer.", config.init_deviation, &config.tuning};
  const Initializer normal{0, config.init_deviation};
  const Shape table_shape = {config.vocabulary, config.hidden};

  graph.begin_block("embedding");
  graph.keep_tokens_whole(true);
  const ValueId table = graph.parameter({"transformer.wte.weight", table_shape}, normal, Sharding::kRows);
  const ValueId positions = graph.parameter({"transformer.wpe.weight", {config.positions, config.hidden}}, normal);
  const ops::TokenRows rows = trained_rows(graph, config.tuning.lora, "transformer.wte", config.hidden);
  ValueId x =
      graph.redistribute(ops::add_token_rows(graph, ops::embedding(graph, table), rows, -1), Sharding::kReplicated);
  x = ops::dropout(graph, ops::add_positions(graph, x, positions), {model.prefix, config.embedding_dropout});
  graph.keep_tokens_whole(false);
  x = graph.redistribute(x, Sharding::kReplicated);

  for (int index = 0; index < config.layers; ++index) {
    graph.begin_block(fmt::format("layer {}", index));
    const Layers layer = model.within(fmt::format("h.{}", index));
    x = feed_forward(layer, config, self_attention(layer, config, x));
  }

  graph.begin_block("head");
  x = graph.redistribute(model.layer_norm("ln_f", x, config.norm_epsilon), Sharding::kShared);
  if (config.tied_embeddings) {
    ops::head_loss(graph, x, table, kNoValue, rows);
  } else {
    const ValueId head = graph.parameter({"lm_head.weight", table_shape}, normal, Sharding::kRows);
    ops::head_loss(graph, x, head, kNoValue, trained_rows(graph, config.tuning.lora, "lm_head", config.hidden));
  }
  return graph;
}

ModelConfig families::gpt2(const Json& config) {
  require_setting(config["add_cross_attention"], false);
  require_setting(config["is_causal"], true);
  require_setting(config["scale_attn_weights"], true);
  require_setting(config["scale_attn_by_inverse_layer_idx"], false);
  const ClassicConfig sizes = read_sizes(config);
  return {.architecture = "GPT2LMHeadModel",
          .vocabulary = sizes.vocabulary,
          .max_positions = sizes.positions,
          .learned_positions = true,
          .takes_adapters = true,
          .transposed_projections = true,
          .names = {"transformer.", "transformer.wte", "lm_head", sizes.tied_embeddings},
          .graph = [sizes](GraphOptions options, const FineTuning& tuning) {
            ClassicConfig tuned = sizes;
            tuned.tuning = tuning;
            return gpt2_graph(tuned, std::move(options));
          }};
}

}  // namespace spillway
