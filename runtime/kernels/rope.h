#pragma once

#include <cmath>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"
#include "runtime/kernels/rotary.h"
#include "runtime/kernels/row_starts.h"

namespace spillway {

constexpr int kMostRopePairs = 256;

// Where a Rotary is applied.
struct Rotation {
  const int32_t* positions = nullptr;
  RowStarts rows;
  int head_size = 0;
  int query_heads = 0;  // They come first.
  bool inverse = false;
};

SPILLWAY_INLINE int32_t length_of_row_with(int64_t token, const RowStarts& rows) {
  int64_t low = 0;
  for (int64_t high = rows.rows; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (rows.starts[middle] <= token ? low : high) = middle;
  }
  return rows.starts[low + 1] - rows.starts[low];
}

SPILLWAY_INLINE float query_factor(float growth, int32_t position, int32_t trained_positions) {
  if (growth == 0) return 1;
  const int32_t stretches = position / trained_positions;
  return 1 + growth * logf(static_cast<float>(1 + stretches));
}

class RopeKernels : public KernelFamily {
 public:
  static std::unique_ptr<RopeKernels> on_cpu();
  static std::unique_ptr<RopeKernels> on_cuda(const KernelContext& context);

  virtual void rotate(Matrix heads, const Rotary& rotary, const Rotation& rotation) = 0;
  // Each token's cosines and then its sines, in fp32, for a Rotary that has no long frequencies.
  virtual void tabulate(const Rotary& rotary, const int32_t* positions, Matrix turns) = 0;
};

}  // namespace spillway
