#include "models/layers/attention.h"

namespace spillway {

SelfAttention::SelfAttention(const Layers& layers, ValueId x, const AttentionShape& whole, bool bias)
    : layers_(layers),
      shape_(layers.share_of(whole)),
      qkv_(layers.widen(x,
                        {{"q_proj", whole.query_width()}, {"k_proj", whole.key_width()}, {"v_proj", whole.key_width()}},
                        bias, Recompute::kProjections)) {}

SelfAttention& SelfAttention::norm_heads(float epsilon) {
  const ValueId query_gain = layers_.gain("q_norm", shape_.head_size, Sharding::kShared);
  const ValueId key_gain = layers_.gain("k_norm", shape_.head_size, Sharding::kShared);
  qkv_ = ops::head_norm(layers_.graph, qkv_, query_gain, key_gain, shape_, epsilon);
  return *this;
}

SelfAttention& SelfAttention::rotate(const Rotary& rotary) {
  qkv_ = ops::rope(layers_.graph, qkv_, shape_, rotary.frequencies, rotary.scale);
  return *this;
}

ValueId SelfAttention::add_to(ValueId residual, bool bias) const {
  return layers_.add_back("o_proj", ops::attention(layers_.graph, qkv_, shape_), bias, residual);
}

}  // namespace spillway
