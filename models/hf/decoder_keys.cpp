#include "models/hf/decoder_keys.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

// A key that is left out takes the family's default, but an explicit null takes `derived`.
int count_or_derived(const Json& value, int family_default, int derived) {
  if (value.is_set()) return static_cast<int>(value.integer(1, kMaxCount));
  return value.exists() || family_default == 0 ? derived : family_default;
}

void refuse_other_attention(const Json& config) {
  if (const Json value = config["is_causal"]; value.exists() && !is_on(value)) {
    value.reject("only causal attention is implemented for this family");
  }
}

AttentionShape read_heads(const Json& config, const DecoderDefaults& defaults, int64_t hidden) {
  const int heads = count_or(config["num_attention_heads"], defaults.heads, kMaxCount);
  const int kv_heads = count_or_derived(config["num_key_value_heads"], defaults.kv_heads, heads);
  if (heads % kv_heads != 0) {
    config["num_key_value_heads"].reject(
        fmt::format("{} key heads must divide the {} of num_attention_heads", kv_heads, heads));
  }
  const int size = count_or_derived(config["head_dim"], defaults.head_size, static_cast<int>(hidden / heads));
  if (size == 0 || size % 2 != 0) {
    config["head_dim"].reject(fmt::format("RoPE needs an even head size of at least 2, not {}", size));
  }
  return {heads, kv_heads, size};
}

}  // namespace

Decoder read_sizes(const Json& config, std::string_view architecture, const DecoderDefaults& defaults) {
  refuse_other_attention(config);
  Decoder decoder{.architecture = architecture};
  decoder.vocabulary = count_or(config["vocab_size"], defaults.vocabulary, kMaxWidth);
  decoder.hidden = count_or(config["hidden_size"], defaults.hidden, kMaxWidth);
  decoder.intermediate = count_or(config["intermediate_size"], defaults.intermediate, kMaxWidth);
  decoder.layers = count_or(config["num_hidden_layers"], defaults.layers, kMaxCount);
  decoder.max_positions = count_or<int64_t>(config["max_position_embeddings"], defaults.max_positions, kMaxPositions);
  decoder.heads = read_heads(config, defaults, decoder.hidden);
  decoder.norm_epsilon = magnitude_or(config["rms_norm_eps"], defaults.norm_epsilon);
  decoder.init_deviation = magnitude_or(config["initializer_range"], 0.02F);
  if (const Json rate = config["attention_dropout"]; rate.is_set()) {
    decoder.attention_dropout = magnitude_or(rate, 0);
    if (decoder.attention_dropout == 1) rate.reject("it must be below 1");
  }
  const Json padding = config["pad_token_id"];
  decoder.padding_id = padding.exists() ? read_padding_id(padding, decoder.vocabulary) : defaults.padding_id;
  const Json tied = config["tie_word_embeddings"];
  decoder.names.tied = tied.exists() ? is_on(tied) : defaults.tied;
  decoder.names.exports_as_stored = true;
  return decoder;
}

Decoder read_decoder(const Json& config, std::string_view architecture, const DecoderDefaults& defaults) {
  Decoder decoder = read_sizes(config, architecture, defaults);
  decoder.rotary = rotary_of(read_rope(config, defaults.rope, decoder.heads.head_size, decoder.max_positions));
  return decoder;
}

Decoder read_older_decoder(const Json& config, std::string_view architecture, const DecoderDefaults& defaults) {
  Decoder decoder = read_sizes(config, architecture, defaults);
  decoder.names.exports_as_stored = false;
  const Rope rope = read_rope(config, defaults.rope, decoder.heads.head_size, decoder.max_positions);
  decoder.rotary = rotary_of(rope);
  decoder.respell = [config, rope](nlohmann::json& exported) {
    // Some families and versions take a null here for a size.
    if (exported.contains("head_dim")) exported["head_dim"] = rope.head_size;
    respell_rope(config, rope, exported);
  };
  return decoder;
}

void require_silu(const Json& activation) {
  if (activation.exists() && activation.text() != "silu" && activation.text() != "swish") {
    activation.reject("only silu is implemented for this family");
  }
}

int window_or(const Json& size, int fallback) {
  return size.exists() && !size.is_set() ? 0 : count_or(size, fallback, kMaxPositions);
}

std::vector<bool> read_full_layers(const Json& config, int layers, std::string_view other, int every) {
  std::vector<bool> full(layers);
  const Json types = config["layer_types"];
  if (!types.is_set()) {
    for (int layer = every - 1; layer < layers; layer += every) full[layer] = true;
    return full;
  }
  const std::vector<Json> items = types.items(layers);
  if (std::ssize(items) != layers) types.reject(fmt::format("it must have an item for each of the {} layers", layers));
  for (int layer = 0; layer < layers; ++layer) {
    full[layer] = items[layer].text() == "full_attention";
    if (!full[layer] && items[layer].text() != other)
      items[layer].reject(fmt::format("it must be full_attention or {}", other));
  }
  return full;
}

std::vector<int> read_windows(const Json& config, int layers, int window, int first, std::string_view needs) {
  const Json types = config["layer_types"];
  const std::vector<bool> full = read_full_layers(config, layers, "sliding_attention", kMaxCount + 1);
  std::vector<int> windows(layers, 0);
  for (int layer = types.is_set() ? 0 : first; layer < layers; ++layer) {
    if (full[layer]) continue;
    if (window == 0 && types.is_set()) types.items(layers)[layer].reject(fmt::format("that needs {}", needs));
    windows[layer] = window;
  }
  return windows;
}

std::vector<int> read_windows_but_every(const Json& config, int layers, int default_window, int every) {
  const Json size = config["sliding_window"];
  std::vector<int> windows;
  for (const bool full : read_full_layers(config, layers, "sliding_attention", every)) {
    windows.push_back(full ? 0 : window_or(size, default_window));
    if (!full && windows.back() == 0) size.reject("the layers with sliding_attention need one");
  }
  return windows;
}

std::vector<int> read_upper_windows(const Json& config, int layers) {
  const int window = is_on(config["use_sliding_window"]) ? window_or(config["sliding_window"], 4096) : 0;
  const Json full_layers = config["max_window_layers"];
  const bool counts = window > 0 && full_layers.exists() && !config["layer_types"].is_set();
  const int first = counts ? static_cast<int>(full_layers.integer(0, kMaxCount)) : 28;
  return read_windows(config, layers, window, first, "sliding_window and use_sliding_window");
}

void read_experts(const Json& config, const std::string& count_key, int default_count, int default_top_k,
                  Decoder& decoder, const std::string& top_k_key) {
  Experts& experts = decoder.experts;
  const Json top_k = config[top_k_key];
  experts.count = count_or(aliased(config, "num_local_experts", "num_experts"), default_count, kMostExperts);
  experts.top_k = count_or(top_k, default_top_k, kMostExpertsAToken);
  if (experts.top_k > experts.count) {
    top_k.reject(fmt::format("a token cannot go to {} of {} experts", experts.top_k, experts.count));
  }
  experts.layers.resize(decoder.layers);
  std::iota(experts.layers.begin(), experts.layers.end(), 0);
  decoder.balance_loss = {magnitude_or(config["router_aux_loss_coef"], 0.001F), is_on(config["output_router_logits"])};
  if (!decoder.respell) return;
  decoder.respell = [others = decoder.respell, count_key, count = experts.count](nlohmann::json& exported) {
    others(exported);
    exported.erase("num_local_experts");
    exported.erase("num_experts");
    exported[count_key] = count;
  };
}

}  // namespace spillway
