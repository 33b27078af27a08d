#pragma once

#include "runtime/cuda/check.h"
#include "runtime/kernels/kernels.h"

namespace spillway {

// The products of many small experts in one launch, through CUTLASS. Their sizes never leave the device.
class GroupedProducts {
 public:
  explicit GroupedProducts(cudaStream_t stream);

  // False, with nothing written, unless this is a Hopper GPU and the products are in bf16, aligned and small.
  bool multiply(const ExpertProducts& products);

 private:
  cudaStream_t stream_;
  int multiprocessors_ = 0;  // 0 on other GPUs.
  Owned<void*, cudaFree> scratch_;
};

}  // namespace spillway
