#pragma once

#include "runtime/cuda/vectors.cuh"

namespace spillway {

// As fine as results of type T need.
template <class T>
struct Sigmoid {
  __device__ float operator()(float x) const {
    const float denominator = 1 + exponential<T>(-x);
    return sizeof(T) == 4 ? 1 / denominator : __fdividef(1, denominator);
  }
};

}  // namespace spillway
