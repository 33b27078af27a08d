#pragma once

#include <cuda_runtime_api.h>

#include "runtime/kernels/family.h"

namespace spillway {

// The base of a family's CUDA kernels.
template <class Family>
class OnStream : public Family {
 public:
  explicit OnStream(const KernelContext& context) : stream_(static_cast<cudaStream_t>(context.cuda_stream)) {}

 protected:
  cudaStream_t stream_;
};

}  // namespace spillway
