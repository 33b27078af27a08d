#pragma once

#include <cstdint>

namespace spillway {

// The sizes of a Gated DeltaNet layer. Each key head serves a group of neighbouring value heads.
struct DeltaNet {
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int convolution_width = 0;
  float norm_epsilon = 0;

  constexpr int group() const { return value_heads / key_heads; }
  constexpr int64_t key_width() const { return int64_t{key_heads} * key_size; }
  constexpr int64_t value_width() const { return int64_t{value_heads} * value_size; }
  constexpr int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  constexpr int64_t state_elements() const { return value_width() * key_size; }  // Of one row, over all heads.
};

}  // namespace spillway
