#pragma once

#include "runtime/cuda/tensor_cores.cuh"
#include "runtime/cuda/vectors.cuh"

namespace spillway {

// As fine as results of type T need.
template <class T>
struct Sigmoid {
  __device__ float operator()(float x) const {
    if (sizeof(T) == 4) return 1 / (1 + expf(-x));
    // The library's fast functions spend several more instructions on subnormals.
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + mma::power_of_two(x * -1.44269504F)));
    return inverse;
  }
};

}  // namespace spillway
