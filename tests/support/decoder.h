#pragma once

#include "models/layers/decoder.h"

namespace spillway::test {

// A decoder of no family, in which a test can mix all that the shared layers have. It has Llama's tensor names.
struct DecoderConfig {
  struct Mixture {
    int count = 0;
    int top_k = 0;
    int64_t intermediate = 0;
    float balance_weight = 0;
    std::vector<int> layers;  // Ascending. None in a dense model.
  };

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float init_deviation = 0.02F;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  std::vector<int> windows;
  std::vector<float> rope_frequencies;
  Mixture experts;
  Lora lora;
};

Graph decoder_graph(const DecoderConfig& config, GraphOptions options);

}  // namespace spillway::test
