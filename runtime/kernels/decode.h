#pragma once

#include "runtime/base/encoding.h"
#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

class DecodeKernels : public KernelFamily {
 public:
  static std::unique_ptr<DecodeKernels> on_cpu();
  static std::unique_ptr<DecodeKernels> on_cuda(const KernelContext& context);

  // Fills the contiguous `out` with the elements from `first` on, counted from the block that starts at `blocks`.
  virtual void decode(Codes codes, const std::byte* blocks, int64_t first, Matrix out) = 0;
};

}  // namespace spillway
