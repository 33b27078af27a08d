#pragma once

#include "runtime/cuda/tensor_cores.cuh"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/glu.h"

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

// For bf16. Told that the gating is_simple(), the compiler drops much of the arithmetic.
__device__ inline Gated simply_gated(const Gating& gating, float gate, float up) {
  return gated({gating.linear, gating.cubic, Gating{}.limit, -0.0F}, gate, up, Sigmoid<Bf16>{});
}

}  // namespace spillway
