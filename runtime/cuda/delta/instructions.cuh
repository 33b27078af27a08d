#pragma once

// What the chunked kernels need of the GPU beyond tensor_cores.cuh.

#include "runtime/cuda/check.h"
#include "runtime/cuda/tensor_cores.cuh"

namespace spillway::delta {

// Of a matrix of 8 x 8 of which each lane has a pair.
__device__ inline uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <class T>
__device__ T* in_shared(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <int kThreads, class... Arguments>
void launch(const char* name, void (*kernel)(Arguments...), dim3 grid, int shared_bytes, cudaStream_t stream,
            const std::type_identity_t<Arguments>&... arguments) {
  if (shared_bytes > 0)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), name);
  kernel<<<grid, kThreads, shared_bytes, stream>>>(arguments...);
  check_launch(name);
}

}  // namespace spillway::delta
