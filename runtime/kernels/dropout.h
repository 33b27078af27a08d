#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// Which elements are zeroed is a function of the key, the token and the column. Rows cycle through `tokens` tokens, one
// cycle a head.
struct Dropout {
  float rate = 0;  // Below 1.
  RandomKey key;
  int64_t first_token = 0;
  int64_t tokens = 1;
  int64_t first_head = 0;
  int64_t first_column = 0;

  SPILLWAY_INLINE RandomKey row_key(int64_t row) const {
    return key.with(first_token + row % tokens).with(first_head + row / tokens);
  }

  SPILLWAY_INLINE float factor(RandomKey row, int64_t column) const {
    return row.bits(static_cast<uint32_t>(first_column + column)) < static_cast<uint32_t>(rate * 0x1p32F)
               ? 0
               : 1 / (1 - rate);
  }
};

class DropoutKernels : public KernelFamily {
 public:
  static std::unique_ptr<DropoutKernels> on_cpu();
  static std::unique_ptr<DropoutKernels> on_cuda(const KernelContext& context);

  // out = dropped x + the optional addend. It may be x itself.
  virtual void dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) = 0;
};

}  // namespace spillway
