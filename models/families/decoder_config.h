#pragma once

#include <cstdint>
#include <vector>

namespace spillway {

// The layers whose MLP is a mixture of experts.
struct ExpertsConfig {
  int count = 0;
  int top_k = 0;
  int64_t intermediate = 0;
  bool normalise = true;       // The weights of a token's experts sum to 1.
  float balance_weight = 0;    // Of the routers' balance loss.
  bool mixtral_names = false;  // block_sparse_moe and w1 to w3, in place of a dense MLP's names.
  std::vector<int> layers;     // Ascending. None in a dense model.
};

// The shape and arithmetic of a Llama-like decoder, whichever family's config it came from.
struct DecoderConfig {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int64_t max_positions = 0;
  float norm_epsilon = 1e-6F;
  float init_deviation = 0.02F;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;                 // An RMS norm over each query and key head.
  int32_t padding_id = -1;              // As in torch.nn.Embedding, looking this id up sends it no gradient.
  std::vector<int> windows;             // For each layer, the keys that a query sees, itself included; 0 is all.
  std::vector<float> rope_frequencies;  // Radians a position, for each of the head_size / 2 pairs.
  float rope_scale = 1;                 // Multiplies the sine and the cosine.
  ExpertsConfig experts;
};

}  // namespace spillway
