#pragma once

// What differs between the Llama-like families, as data. The values are those of transformers' config classes.

#include <cstdint>
#include <string_view>

#include "runtime/io/json.h"

namespace spillway {

enum class Bias : uint8_t { kNever, kAlways, kConfigured };

enum class Windows : uint8_t {
  kNone,
  kEveryLayer,   // Unless sliding_window is null.
  kIfSized,      // Every layer, if sliding_window is set.
  kIfUsed,       // Every layer, with use_sliding_window.
  kUpperLayers,  // From max_window_layers on, and only with use_sliding_window.
};

enum class Experts : uint8_t { kNone, kMixtral, kQwen };

struct DecoderFamily {
  std::string_view model_type;
  std::string_view architecture;

  // For keys that config.json leaves out. Where these two are 0, they follow from the number of heads.
  int kv_heads = 0;
  int head_size = 0;
  int64_t vocabulary = 0;
  int64_t intermediate = 0;
  int64_t max_positions = 0;
  int64_t hidden = 4096;
  int layers = 32;
  float norm_epsilon = 1e-6F;
  double rope_theta = 10000;

  Bias qkv_bias = Bias::kNever;
  Bias output_bias = Bias::kNever;
  Bias mlp_bias = Bias::kNever;
  bool qk_norm = false;
  Windows windows = Windows::kNone;
  Experts experts = Experts::kNone;
};

// The family that the config's model_type names. Refuses any other.
const DecoderFamily& decoder_family_of(const Json& config);

}  // namespace spillway
