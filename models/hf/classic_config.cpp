#include "models/hf/classic_config.h"

#include "models/hf/config_values.h"

namespace spillway {
namespace {

bool has_type(const Json& config, std::string_view type) {
  return config["model_type"].is_set() && config["model_type"].text() == type;
}

Gelu gelu_or(const Json& value, Gelu fallback) {
  if (!value.exists()) return fallback;
  const std::string name = value.text();
  if (name == "gelu" || name == "gelu_python") return Gelu::kErf;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") return Gelu::kTanh;
  value.reject("only gelu and its tanh form, gelu_new, are implemented for this family");
}

float dropout_rate(const Json& value) {
  const float rate = magnitude_or(value, 0.1F);
  if (rate == 1) value.reject("that drops everything, so it must be below 1");
  return rate;
}

void require(const Json& value, bool wanted) {
  if (value.exists() && is_on(value) != wanted) value.reject(fmt::format("only {} is implemented", wanted));
}

int read_heads(const Json& value, int64_t hidden) {
  const int heads = count_or(value, 12, kMaxCount);
  if (hidden % heads != 0) value.reject(fmt::format("{} heads must divide the hidden size of {}", heads, hidden));
  return heads;
}

ClassicConfig read_gpt2(const Json& config) {
  require(config["is_causal"], true);
  require(config["scale_attn_weights"], true);
  require(config["scale_attn_by_inverse_layer_idx"], false);
  const auto hidden = count_or<int64_t>(aliased(config, "n_embd", "hidden_size"), 768, kMaxWidth);
  return {.vocabulary = count_or<int64_t>(config["vocab_size"], 50257, kMaxWidth),
          .hidden = hidden,
          .intermediate = config["n_inner"].is_set() ? config["n_inner"].integer(1, kMaxWidth) : 4 * hidden,
          .layers = count_or(aliased(config, "n_layer", "num_hidden_layers"), 12, kMaxCount),
          .heads = read_heads(aliased(config, "n_head", "num_attention_heads"), hidden),
          .positions = count_or<int64_t>(aliased(config, "n_positions", "max_position_embeddings"), 1024, kMaxWidth),
          .gelu = gelu_or(config["activation_function"], Gelu::kTanh),
          .norm_epsilon = magnitude_or(config["layer_norm_epsilon"], 1e-5F),
          .embedding_dropout = dropout_rate(config["embd_pdrop"]),
          .residual_dropout = dropout_rate(config["resid_pdrop"]),
          .attention_dropout = dropout_rate(config["attn_pdrop"])};
}

ClassicConfig read_bert(const Json& config) {
  require(config["is_causal"], false);
  require(config["is_decoder"], false);
  if (const Json type = config["position_embedding_type"]; type.is_set() && type.text() != "absolute") {
    type.reject("only absolute positions are implemented");
  }
  const auto vocabulary = count_or<int64_t>(config["vocab_size"], 30522, kMaxWidth);
  const auto hidden = count_or<int64_t>(config["hidden_size"], 768, kMaxWidth);
  return {.vocabulary = vocabulary,
          .hidden = hidden,
          .intermediate = count_or<int64_t>(config["intermediate_size"], 3072, kMaxWidth),
          .layers = count_or(config["num_hidden_layers"], 12, kMaxCount),
          .heads = read_heads(config["num_attention_heads"], hidden),
          .positions = count_or<int64_t>(config["max_position_embeddings"], 512, kMaxWidth),
          .gelu = gelu_or(config["hidden_act"], Gelu::kErf),
          .norm_epsilon = magnitude_or(config["layer_norm_eps"], 1e-12F),
          .embedding_dropout = dropout_rate(config["hidden_dropout_prob"]),
          .residual_dropout = dropout_rate(config["hidden_dropout_prob"]),
          .attention_dropout = dropout_rate(config["attention_probs_dropout_prob"]),
          .token_types = count_or(config["type_vocab_size"], 2, kMaxCount),
          .padding_id = config["pad_token_id"].exists() ? read_padding_id(config["pad_token_id"], vocabulary) : 0};
}

}  // namespace

bool is_classic(const Json& config) { return has_type(config, "gpt2") || has_type(config, "bert"); }

ClassicConfig read_classic_config(const Json& config) {
  refuse_unsupported_storage(config);
  require(config["add_cross_attention"], false);
  ClassicConfig classic = has_type(config, "bert") ? read_bert(config) : read_gpt2(config);
  classic.init_deviation = magnitude_or(config["initializer_range"], 0.02F);
  classic.tied_embeddings = !config["tie_word_embeddings"].exists() || is_on(config["tie_word_embeddings"]);
  return classic;
}

ModelConfig read_classic_model(const Json& config) {
  const ClassicConfig classic = read_classic_config(config);
  const bool bert = has_type(config, "bert");
  return {.architecture = bert ? "BertForMaskedLM" : "GPT2LMHeadModel",
          .vocabulary = classic.vocabulary,
          .max_positions = classic.positions,
          .tied_embeddings = classic.tied_embeddings,
          .learned_positions = true,
          .masked_lm = bert,
          .graph = [classic, bert](GraphOptions options) {
            return (bert ? bert_graph : gpt2_graph)(classic, std::move(options));
          }};
}

}  // namespace spillway
