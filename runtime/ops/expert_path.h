#pragma once

#include <string>

#include "runtime/base/dtype.h"
#include "runtime/kernels/abilities.h"

namespace spillway::ops {

// kApart reads the experts' counts, and launches a product for each.
enum class ExpertPath : uint8_t { kApart, kPortable, kHopper };

struct ExpertChoice {
  ExpertPath path = ExpertPath::kApart;
  std::string why_slow;     // Empty where the device has nothing much faster.
  double bytes_a_flop = 0;  // What a grouped product takes longer than cuBLASLt's, in the time of that much traffic.
};

// For experts whose matrices are rows x cols.
ExpertChoice choose_experts(const Abilities& device, DType type, int64_t rows, int64_t cols);

}  // namespace spillway::ops
