#pragma once

#include <string>

#include "runtime/base/dtype.h"
#include "runtime/kernels/abilities.h"
#include "runtime/kernels/attention_shape.h"

namespace spillway::ops {

enum class AttentionPath : uint8_t { kPlain, kPortable, kHopper, kCudnn };

struct AttentionChoice {
  AttentionPath path = AttentionPath::kPlain;
  std::string why_slow;  // Empty where the device has nothing much faster.
};

AttentionChoice choose_attention(const Abilities& device, bool deterministic, const AttentionShape& shape, DType type);

// On average, in a row of this length.
double keys_a_query(const AttentionShape& shape, int64_t row);

// The kernels for rows of about this length. Where cuDNN was chosen, ours for Hopper still take rows that are too short
// to repay its conversions, and for packed rows its copies. What they take when full, they also take shorter or packed.
AttentionPath path_for_rows(AttentionPath chosen, const Abilities& device, const AttentionShape& shape, int64_t row,
                            bool packed);

struct AttentionPrice {
  double slowdown = 1;  // Of its products, against the machine's rate for attention.
  double passes = 0;    // What does not grow with the row, in passes over the queries.
};

AttentionPrice price_of(AttentionPath path, const Abilities& device, const AttentionShape& shape, bool packed,
                        bool backward);

}  // namespace spillway::ops
