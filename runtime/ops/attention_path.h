#pragma once

#include <string>

#include "runtime/base/dtype.h"
#include "runtime/kernels/abilities.h"
#include "runtime/kernels/attention_shape.h"

namespace spillway::ops {

enum class AttentionPath : uint8_t { kPlain, kCudnn };

struct AttentionChoice {
  AttentionPath forward = AttentionPath::kPlain;
  AttentionPath backward = AttentionPath::kPlain;
  std::string why_plain;  // Empty if both are fused, and on the CPU, which has nothing else.
};

AttentionChoice choose_attention(const Abilities& device, bool deterministic, const AttentionShape& shape, DType type);

}  // namespace spillway::ops
