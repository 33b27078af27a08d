#pragma once

// The keys of config.json that decoders of several families read alike.

#include "models/hf/config_values.h"
#include "models/hf/rope.h"
#include "models/layers/decoder.h"

namespace spillway {

// For keys that config.json leaves out, as in the family's config class in transformers.
struct DecoderDefaults {
  int64_t vocabulary = 0;
  int64_t hidden = 4096;
  int64_t intermediate = 0;
  int layers = 32;
  int heads = 32;
  int kv_heads = 0;  // Where these two are 0, they follow from the number of heads.
  int head_size = 0;
  int64_t max_positions = 0;
  float norm_epsilon = 1e-6F;
  RopeDefaults rope;
  int32_t padding_id = -1;
  bool tied = false;
};

// The sizes, heads and tying. Refuses attention that is not causal.
Decoder read_sizes(const Json& config, std::string_view architecture, const DecoderDefaults& defaults);

// Those, and one RoPE for all layers. An export's config.json and tensor names are the source's.
Decoder read_decoder(const Json& config, std::string_view architecture, const DecoderDefaults& defaults);

// The same for a family that transformers 4 has too: exports are spelled so that it and version 5 read them alike.
Decoder read_older_decoder(const Json& config, std::string_view architecture, const DecoderDefaults& defaults);

void require_silu(const Json& activation);

// For each layer, whether it has full_attention and not `other`, as layer_types says. Without that, every nth has.
std::vector<bool> read_full_layers(const Json& config, int layers, std::string_view other, int every);

// 0 for a null, which is no window.
int window_or(const Json& size, int fallback);

// For each layer, as layer_types says; without it, `window` from layer `first` on. `needs` names the keys that give
// one.
std::vector<int> read_windows(const Json& config, int layers, int window, int first, std::string_view needs);

// The same, where without layer_types every nth layer has no window.
std::vector<int> read_windows_but_every(const Json& config, int layers, int default_window, int every);

// The windows of use_sliding_window, which start at max_window_layers.
std::vector<int> read_upper_windows(const Json& config, int layers);

// Gives every layer experts, and reads their balance loss. transformers 4 knows their number only as `count_key`.
void read_experts(const Json& config, const std::string& count_key, int default_count, int default_top_k,
                  Decoder& decoder, const std::string& top_k_key = "num_experts_per_tok");

}  // namespace spillway
