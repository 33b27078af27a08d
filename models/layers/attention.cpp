#include "models/layers/attention.h"

namespace spillway {
namespace {

std::vector<Outputs> outputs_of(const AttentionShape& whole, Projected projected) {
  const int64_t queries = whole.query_width();
  const int64_t keys = whole.key_width();
  if (projected == Projected::kFused) return {{"qkv_proj", whole.qkv_width(), {queries, keys, keys}}};
  std::vector<Outputs> outputs = {{"q_proj", projected == Projected::kGated ? 2 * queries : queries}};
  if (projected == Projected::kQueries) return outputs;
  outputs.push_back({"k_proj", keys});
  if (projected != Projected::kKeysAsValues) outputs.push_back({"v_proj", keys});
  return outputs;
}

}  // namespace

SelfAttention::SelfAttention(const Layers& layers, ValueId x, const AttentionShape& whole, bool bias,
                             Projected projected)
    : layers_(layers),
      shape_(layers.share_of(whole)),
      projected_(projected),
      hidden_(layers.graph.value(x).cols),
      qkv_(layers.widen(x, outputs_of(whole, projected), bias, Recompute::kProjections)) {
  if (projected != Projected::kGated) return;
  const int64_t size = shape_.head_size;
  gate_ = ops::columns(layers_.graph, qkv_, {size, size, shape_.heads, 2 * size});
}

SelfAttention& SelfAttention::norm_heads(float epsilon, float offset, bool values_too) {
  const int64_t size = shape_.head_size;
  const int64_t query_pitch = projected_ == Projected::kGated ? 2 * size : size;
  const auto gain = [&](const char* name) { return layers_.gain(name, size, Sharding::kShared, offset); };
  std::vector<ops::NormPart> parts = {{{0, size, shape_.heads, query_pitch}, gain("q_norm")}};
  if (projected_ != Projected::kQueries) {
    const int64_t keys = shape_.heads * query_pitch;
    const int64_t values = projected_ == Projected::kKeysAsValues ? keys : keys + shape_.key_width();
    parts.push_back({{keys, size, shape_.kv_heads}, gain("k_norm")});
    parts.push_back({{values, size, shape_.kv_heads}, kNoValue, values_too});
  }
  qkv_ = ops::norm_parts(layers_.graph, qkv_, parts, epsilon, {offset});
  return *this;
}

SelfAttention& SelfAttention::norm_across_heads(float epsilon) {
  const int64_t queries = shape_.query_width();
  const int64_t keys = shape_.key_width();
  const int ranks = layers_.graph.mesh().size(Group::kTensor);
  qkv_ = ops::norm_parts(layers_.graph, qkv_,
                         {{{0, queries}, layers_.gain("q_norm", ranks * queries, Sharding::kColumns)},
                          {{queries, keys}, layers_.gain("k_norm", ranks * keys, Sharding::kColumns)},
                          {{queries + keys, keys}, kNoValue, false}},
                         epsilon, {});
  return *this;
}

SelfAttention& SelfAttention::rotate(const Rotary& rotary) {
  AttentionShape present = shape_;
  if (projected_ == Projected::kQueries) present.kv_heads = 0;
  qkv_ = ops::rope(layers_.graph, qkv_, present, rotary);
  return *this;
}

ValueId SelfAttention::keys_and_values() const {
  return ops::columns(layers_.graph, qkv_, {shape_.query_width(), 2 * shape_.key_width()}, Recompute::kAll);
}

SelfAttention& SelfAttention::borrow(ValueId keys_and_values) {
  qkv_ = ops::join(layers_.graph, qkv_, keys_and_values);
  return *this;
}

SelfAttention& SelfAttention::with_sinks() {
  const int64_t heads = int64_t{shape_.heads} * layers_.graph.mesh().size(Group::kTensor);
  sinks_ =
      layers_.graph.parameter({layers_.prefix + "sinks", {heads}}, {0, layers_.init_deviation}, Sharding::kColumns);
  return *this;
}

ValueId SelfAttention::add_to(ValueId residual, bool bias) const {
  ValueId mixed = ops::attention(layers_.graph, qkv_, shape_, {layers_.prefix, layers_.attention_dropout}, sinks_);
  if (gate_ != kNoValue) mixed = ops::sigmoid_gate(layers_.graph, mixed, gate_);
  return residual == kNoValue ? layers_.narrow("o_proj", mixed, hidden_, bias)
                              : layers_.add_back("o_proj", mixed, bias, residual);
}

}  // namespace spillway
