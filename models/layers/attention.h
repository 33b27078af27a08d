#pragma once

#include "models/layers/layers.h"

namespace spillway {

struct Rotary {
  std::vector<float> frequencies;  // Radians a position, for each pair of a head.
  float scale = 1;                 // Multiplies the sine and the cosine.
};

// A decoder's attention as steps, of which a family takes those that it has, in order.
class SelfAttention {
 public:
  // Projects x by q_proj, k_proj and v_proj. `whole` counts the heads of all tensor ranks.
  SelfAttention(const Layers& layers, ValueId x, const AttentionShape& whole, bool bias);

  // An RMS norm over each query and key head, by q_norm and k_norm.
  SelfAttention& norm_heads(float epsilon);
  SelfAttention& rotate(const Rotary& rotary);

  // Attends, projects by o_proj and adds to the residual.
  ValueId add_to(ValueId residual, bool bias) const;

 private:
  Layers layers_;
  AttentionShape shape_;
  ValueId qkv_;
};

}  // namespace spillway
