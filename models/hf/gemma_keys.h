#pragma once

// The keys that Gemma 3 and Gemma 4 read alike.

#include "models/hf/decoder_keys.h"

namespace spillway {

inline Decoder read_gemma(const Json& config, std::string_view architecture, int64_t vocabulary, int layers) {
  if (const Json name = config["hidden_activation"]; name.exists() && name.text() != "gelu_pytorch_tanh") {
    name.reject("only gelu_pytorch_tanh is implemented for this family");
  }
  return read_sizes(config, architecture,
                    {.vocabulary = vocabulary,
                     .hidden = 2304,
                     .intermediate = 9216,
                     .layers = layers,
                     .heads = 8,
                     .kv_heads = 4,
                     .head_size = 256,
                     .max_positions = 131072,
                     .padding_id = 0,
                     .tied = true});
}

inline float read_logit_cap(const Json& config) {
  const Json cap = config["final_logit_softcapping"];
  return cap.is_set() ? positive_or(cap, 0) : 0;
}

}  // namespace spillway
