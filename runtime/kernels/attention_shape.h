#pragma once

#include <cmath>
#include <cstdint>

namespace spillway {

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;      // The keys that a query sees, itself included; 0 is all.
  bool causal = true;  // Otherwise a query sees its whole row.
  float scale = 0;     // Of the scores; 0 is the usual 1 / sqrt(head_size).

  int64_t query_width() const { return int64_t{heads} * head_size; }
  int64_t key_width() const { return int64_t{kv_heads} * head_size; }
  int64_t qkv_width() const { return query_width() + 2 * key_width(); }
  float score_scale() const { return scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(head_size)); }
};

}  // namespace spillway
