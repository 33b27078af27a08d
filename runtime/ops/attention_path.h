#pragma once

#include <span>
#include <string>

#include "runtime/base/dtype.h"
#include "runtime/kernels/abilities.h"
#include "runtime/kernels/attention_shape.h"

namespace spillway::ops {

enum class AttentionPath : uint8_t { kPlain, kPortable, kCudnn };

struct AttentionChoice {
  AttentionPath path = AttentionPath::kPlain;
  std::string why_slow;  // Empty where the device has nothing much faster.
};

AttentionChoice choose_attention(const Abilities& device, bool deterministic, const AttentionShape& shape, DType type);

// After cuDNN's forward pass, whether the portable backward pass is the faster for these rows. cuDNN's takes packed
// rows only as copies, which short rows do not repay. The plan has room for either, and the price of cuDNN's.
bool prefers_portable_backward(const Abilities& device, const AttentionShape& shape,
                               std::span<const int32_t> row_starts, int64_t longest_row);

// The portable kernels' time, over that of the same work at the machine's rate for attention.
double portable_slowdown(const Abilities& device, const AttentionShape& shape, bool backward);

}  // namespace spillway::ops
