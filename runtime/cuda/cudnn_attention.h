#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "runtime/kernels/kernels.h"

namespace spillway {

// cuDNN's fused attention. Each call returns false where cuDNN refuses the shape or wants more workspace than is there.
class CudnnAttention {
 public:
  CudnnAttention(cudaStream_t stream, Kernels& kernels);
  ~CudnnAttention();
  CudnnAttention(const CudnnAttention&) = delete;
  CudnnAttention& operator=(const CudnnAttention&) = delete;

  bool forward(const AttentionPiece& piece);
  bool backward(const AttentionPiece& piece);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace spillway
