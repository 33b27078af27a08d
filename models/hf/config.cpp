#include "models/hf/config.h"

#include "models/adapters/peft.h"
#include "models/families/decoder.h"
#include "models/hf/classic_config.h"
#include "models/hf/config_values.h"
#include "models/hf/experts_config.h"
#include "models/hf/family.h"
#include "models/hf/rope.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// A key that is left out takes the family's default, but an explicit null takes `derived`.
int count_or_derived(const Json& value, int family_default, int derived) {
  if (value.is_set()) return static_cast<int>(value.integer(1, kMaxCount));
  return value.exists() || family_default == 0 ? derived : family_default;
}

bool has_bias(Bias bias, const Json& value) { return bias == Bias::kConfigured ? is_on(value) : bias == Bias::kAlways; }

void refuse_other_arithmetic(const Json& config) {
  if (const Json value = config["hidden_act"]; value.exists() && value.text() != "silu" && value.text() != "swish") {
    value.reject("only silu is implemented for this family");
  }
  if (const Json value = config["attention_dropout"]; value.is_set() && value.number() != 0) {
    value.reject("attention dropout is not implemented, so set it to 0 to train without it");
  }
  if (const Json value = config["is_causal"]; value.exists() && !is_on(value)) {
    value.reject("only causal attention is implemented for this family");
  }
}

void read_heads(const Json& config, const DecoderFamily& family, DecoderConfig& decoder) {
  decoder.heads = count_or(config["num_attention_heads"], 32, kMaxCount);
  decoder.kv_heads = count_or_derived(config["num_key_value_heads"], family.kv_heads, decoder.heads);
  if (decoder.heads % decoder.kv_heads != 0) {
    config["num_key_value_heads"].reject(
        fmt::format("{} key heads must divide the {} of num_attention_heads", decoder.kv_heads, decoder.heads));
  }
  const auto share = static_cast<int>(decoder.hidden / decoder.heads);
  decoder.head_size = count_or_derived(config["head_dim"], family.head_size, share);
  if (decoder.head_size == 0 || decoder.head_size % 2 != 0) {
    config["head_dim"].reject(fmt::format("RoPE needs an even head size of at least 2, not {}", decoder.head_size));
  }
}

std::vector<int> read_windows(const Json& config, const DecoderFamily& family, int layers) {
  std::vector<int> windows(layers, 0);
  if (family.windows == Windows::kNone) return windows;

  const bool upper = family.windows == Windows::kUpperLayers;
  const Json size = config["sliding_window"];
  const bool unsized = !size.is_set() && (size.exists() || family.windows == Windows::kIfSized);
  const bool unused = (upper || family.windows == Windows::kIfUsed) && !is_on(config["use_sliding_window"]);
  const int window = unsized || unused ? 0 : count_or(size, 4096, kMaxPositions);

  const Json types = config["layer_types"];
  if (!types.is_set() || family.experts != Experts::kNone) {  // The families with experts do not read it.
    const Json full_layers = config["max_window_layers"];
    const int64_t first = !upper || window == 0 ? 0 : full_layers.exists() ? full_layers.integer(0, kMaxCount) : 28;
    for (int64_t layer = first; layer < layers; ++layer) windows[layer] = window;
    return windows;
  }
  const std::vector<Json> items = types.items(layers);
  if (std::ssize(items) != layers) types.reject(fmt::format("it must have an item for each of the {} layers", layers));
  for (int layer = 0; layer < layers; ++layer) {
    const Json& type = items[layer];
    if (type.text() == "full_attention") continue;
    if (type.text() != "sliding_attention") type.reject("it must be full_attention or sliding_attention");
    if (window == 0)
      type.reject(upper ? "that needs sliding_window and use_sliding_window" : "that needs sliding_window");
    windows[layer] = window;
  }
  return windows;
}

}  // namespace

Json read_config_file(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    refuse("{} is not a folder; name the folder that holds {} and the weights", folder.string(), kConfigFile);
  }
  if (fs::symlink_status(folder / kConfigFile, error).type() == fs::file_type::not_found) {
    const bool adapter = fs::exists(folder / kAdapterConfigFile, error);
    refuse("{} has no {}; {}", folder.string(), kConfigFile,
           adapter ? "it holds an adapter, so merge that into its base model first"
                   : "name a model folder in the Hugging Face format");
  }
  return Json::read(folder / kConfigFile);
}

DecoderConfig read_decoder_config(const fs::path& folder) {
  const Json config = read_config_file(folder);
  const DecoderFamily& family = decoder_family_of(config);
  refuse_unsupported_storage(config);
  refuse_other_arithmetic(config);

  DecoderConfig decoder;
  decoder.vocabulary = count_or(config["vocab_size"], family.vocabulary, kMaxWidth);
  decoder.hidden = count_or(config["hidden_size"], family.hidden, kMaxWidth);
  decoder.intermediate = count_or(config["intermediate_size"], family.intermediate, kMaxWidth);
  decoder.layers = count_or(config["num_hidden_layers"], family.layers, kMaxCount);
  decoder.max_positions = count_or<int64_t>(config["max_position_embeddings"], family.max_positions, kMaxPositions);
  read_heads(config, family, decoder);

  decoder.norm_epsilon = magnitude_or(config["rms_norm_eps"], family.norm_epsilon);
  decoder.init_deviation = magnitude_or(config["initializer_range"], 0.02F);
  decoder.tied_embeddings = is_on(config["tie_word_embeddings"]);
  decoder.qkv_bias = has_bias(family.qkv_bias, config["attention_bias"]);
  decoder.output_bias = has_bias(family.output_bias, config["attention_bias"]);
  decoder.mlp_bias = has_bias(family.mlp_bias, config["mlp_bias"]);
  decoder.qk_norm = family.qk_norm;
  decoder.padding_id = read_padding_id(config["pad_token_id"], decoder.vocabulary);
  decoder.windows = read_windows(config, family, decoder.layers);
  decoder.experts = read_experts(config, family.experts, decoder);

  const Rope rope = read_rope(config, decoder.max_positions);
  decoder.rope_frequencies = rope_frequencies(rope, decoder.head_size);
  decoder.rope_scale = static_cast<float>(rope.scale);
  return decoder;
}

ModelConfig read_model_config(const fs::path& folder) {
  const Json config = read_config_file(folder);
  if (is_classic(config)) return read_classic_model(config);
  const DecoderConfig decoder = read_decoder_config(folder);
  return {.architecture = decoder_family_of(config).architecture,
          .vocabulary = decoder.vocabulary,
          .max_positions = decoder.max_positions,
          .tied_embeddings = decoder.tied_embeddings,
          .graph = [decoder](GraphOptions options) { return decoder_graph(decoder, std::move(options)); }};
}

}  // namespace spillway
