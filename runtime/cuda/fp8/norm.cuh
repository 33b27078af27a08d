#pragma once

// A norm that casts its result. Codes alone are made row by row, in one pass. A transpose needs tiles, so a pass over
// the rows first finds their factors.

#include "runtime/cuda/fp8/sources.cuh"

namespace spillway::fp8 {

struct Normed {
  static constexpr int kParts = 1;
  static constexpr int kRowsAtOnce = 8;
  static constexpr int kBlocksAtOnce = 3;

  struct Inputs {
    Values x;
    float inverse;
  };

  __device__ Inputs load(int row, int column) const { return {load_values(norm.x, row, column), inverses[row]}; }

  __device__ void make(const Inputs& in, int row, int column, Values* values) const {
    const auto weight =
        __builtin_bit_cast(Values, __ldg(reinterpret_cast<const uint4*>(norm.weight.row<Bf16>(0) + column)));
    const auto at = [&](int i) { return in.x[i] * in.inverse * (norm.scale * (norm.offset + weight[i])); };
#pragma unroll
    for (int i = 0; i < kWide; i += 2) values[0].set_pair(i, at(i), at(i + 1));
    store_if_wanted(values[0], out, row, column);
  }

  Norm norm;
  Matrix out;
  float* inverses;
};

constexpr int kNormBlocksAtOnce = 6;

// A block holds a row in its registers. With a transpose to make, it writes only the inverses.
__global__ void __launch_bounds__(kThreads, kNormBlocksAtOnce)
    norm_rows_kernel(const __grid_constant__ Normed source, const __grid_constant__ Job job) {
  if (job.is_idle()) return;
  constexpr int kMostVectors = Fp8CastKernels::kWidestNorm / (kThreads * kWide);
  const Fp8Matrix& straight = job.to.straight;
  const bool only_inverses = job.to.transposed.codes != nullptr;
  Scaling scaling(job.exponent());
  const auto column = [](int v) { return static_cast<int>(v * kThreads + threadIdx.x) * kWide; };
  for (int row = blockIdx.x; row < job.rows; row += gridDim.x) {
    Values x[kMostVectors];
#pragma unroll
    for (int v = 0; v < kMostVectors; ++v) {
      if (column(v) < job.cols) x[v] = load_values(source.norm.x, row, column(v));
    }
    float squares = 0;
#pragma unroll
    for (int v = 0; v < kMostVectors; ++v) {
      if (column(v) >= job.cols) break;
#pragma unroll
      for (int i = 0; i < kWide; ++i) squares += x[v][i] * x[v][i];
    }
    const float inverse = rsqrtf(sum_row(squares) / static_cast<float>(job.cols) + source.norm.epsilon);
    if (only_inverses) {
      if (threadIdx.x == 0) source.inverses[row] = inverse;
      continue;
    }
#pragma unroll
    for (int v = 0; v < kMostVectors; ++v) {
      if (column(v) >= job.cols) break;
      Values normed;
      source.make({x[v], inverse}, row, column(v), &normed);
      if (straight.codes == nullptr) continue;
      *reinterpret_cast<uint2*>(straight.codes + row * straight.stride + column(v)) =
          codes_of<Fp8Format::kE4m3>(normed, scaling);
    }
  }
  if (!job.again && !only_inverses && straight.codes != nullptr) settle_scale<Fp8Format::kE4m3>(job, scaling);
}

}  // namespace spillway::fp8
