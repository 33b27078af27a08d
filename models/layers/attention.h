#pragma once

#include "models/layers/layers.h"

namespace spillway {

// What attention's first product gives.
enum class Projected : uint8_t {
  kSeparate,      // q_proj, k_proj and v_proj.
  kFused,         // The same as one tensor, qkv_proj.
  kGated,         // Each of q_proj's heads is followed by a gate for that head's result.
  kKeysAsValues,  // There is no v_proj.
  kQueries,       // Keys and values come from an earlier layer.
};

// A decoder's attention as steps, of which a family takes those that it has, in order. With kGated and kKeysAsValues
// the first must be a norm, which brings the heads into line.
class SelfAttention {
 public:
  // `whole` counts the heads of all tensor ranks.
  SelfAttention(const Layers& layers, ValueId x, const AttentionShape& whole, bool bias,
                Projected projected = Projected::kSeparate);

  // An RMS norm over each query and key head, by q_norm and k_norm. Values may get one too, without a weight.
  SelfAttention& norm_heads(float epsilon, float offset = 0, bool values_too = false);
  // One over all query heads together, and one over all key heads.
  SelfAttention& norm_across_heads(float epsilon);
  SelfAttention& rotate(const Rotary& rotary);

  // For a later layer to borrow.
  ValueId keys_and_values() const;
  SelfAttention& borrow(ValueId keys_and_values);

  // Gives each head a learned score, `sinks`, that takes part in its softmax and has no value.
  SelfAttention& with_sinks();

  // Attends and projects by o_proj, adding to the residual if there is one.
  ValueId add_to(ValueId residual, bool bias) const;
  ValueId output(bool bias) const { return add_to(kNoValue, bias); }

 private:
  Layers layers_;
  AttentionShape shape_;
  Projected projected_;
  int64_t hidden_;
  ValueId qkv_;
  ValueId gate_ = kNoValue;
  ValueId sinks_ = kNoValue;
};

}  // namespace spillway
