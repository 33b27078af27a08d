#pragma once

// Wide loads and stores, and sums over a row of threads.

#include <initializer_list>

#include "runtime/base/matrix.h"
#include "runtime/cuda/check.h"

namespace spillway {

constexpr int kWide = 8;

template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  T at[N];

  __device__ static Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Vector*>(to) = *this; }
  __device__ float operator[](int i) const { return widen(at[i]); }
  __device__ void set(int i, float value) { at[i] = narrow<T>(value); }
};

// Whether every row of every matrix starts where a vector of kWide elements can be loaded.
inline bool rows_aligned(std::initializer_list<Matrix> matrices) {
  for (const Matrix& matrix : matrices) {
    if (matrix && (reinterpret_cast<uintptr_t>(matrix.data) % 16 != 0 || matrix.stride % kWide != 0)) return false;
  }
  return true;
}

// Calls body.operator()<T, N>() with the element type and the vector width.
template <class Body>
void with_vectors(DType type, bool wide, const Body& body) {
  with_type(type, [&]<class T>(T) {
    if (wide) {
      body.template operator()<T, kWide>();
    } else {
      body.template operator()<T, 1>();
    }
  });
}

// One thread for each vector of a matrix: blocks run along a row first, so neighbours touch neighbouring memory.
struct RowGrid {
  static constexpr int kThreads = 256;

  RowGrid(int64_t rows, int64_t cols, int width)
      : vectors(static_cast<uint32_t>(cols / width)),
        threads(
            static_cast<uint32_t>(vectors < kThreads ? round_up(vectors, 32) : (vectors % kThreads ? 128 : kThreads))),
        blocks_a_row(ceil_div(vectors, threads)),
        blocks(static_cast<uint32_t>(rows * blocks_a_row)) {}

  __device__ int64_t row() const { return blockIdx.x / blocks_a_row; }
  __device__ uint32_t vector() const { return blockIdx.x % blocks_a_row * threads + threadIdx.x; }
  __device__ bool outside() const { return vector() >= vectors; }

  uint32_t vectors, threads, blocks_a_row, blocks;
};

template <class T>
__device__ T exchange_lanes(T value, unsigned distance) {
  return __shfl_xor_sync(~0U, value, distance);
}

__device__ inline float2 exchange_lanes(float2 value, unsigned distance) {
  return {exchange_lanes(value.x, distance), exchange_lanes(value.y, distance)};
}

// Joins a value over the threads that share threadIdx.y, in a fixed order, and gives each the result. blockDim.x is a
// power of two up to 32, or a multiple of 32 with blockDim.y of 1.
template <class T, class Join>
__device__ T join_row(T value, Join join) {
  __shared__ T of_warp[32];
  for (unsigned distance = min(blockDim.x, 32U) / 2; distance > 0; distance /= 2) {
    value = join(value, exchange_lanes(value, distance));
  }
  if (blockDim.x <= 32) return value;
  __syncthreads();  // The last call's readers are done.
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll 4
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = join(value, of_warp[warp]);
  return value;
}

__device__ inline float sum_row(float value) {
  return join_row(value, [](float a, float b) { return a + b; });
}

__device__ inline float2 sum_row(float2 values) {
  return join_row(values, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
}

__device__ inline float largest_in_row(float value) {
  return join_row(value, [](float a, float b) { return fmaxf(a, b); });
}

// The hardware's approximation is far finer than a 16-bit result, but fp32 deserves the exact function.
template <class T>
__device__ float exponential(float x) {
  return sizeof(T) == 4 ? expf(x) : __expf(x);
}

}  // namespace spillway
