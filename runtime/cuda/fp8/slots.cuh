#pragma once

// Sources for cast_kernel whose rows are slots, sorted by expert.

#include "runtime/cuda/fp8/sources.cuh"

namespace spillway::fp8 {

struct Dispatched {
  static constexpr int kParts = 1;
  static constexpr int kRowsAtOnce = 8;
  static constexpr int kBlocksAtOnce = 4;
  using Inputs = Values;

  __device__ Inputs load(int row, int column) const {
    return load_values(x, static_cast<uint32_t>(__ldg(slots.sources + row)) / slots.top_k, column);
  }

  __device__ void make(const Inputs& inputs, int row, int column, Values* values) const {
    values[0] = inputs;
    store_if_wanted(inputs, sorted, row, column);
  }

  Matrix x;
  Slots slots;
  Matrix sorted;
};

struct WeightedGlu : Glu {
  struct Inputs : Glu::Inputs {
    float weight;
  };

  __device__ Inputs load(int row, int column) const {
    return {Glu::load(row, column), __ldg(slots.weights + __ldg(slots.sources + row))};
  }

  __device__ void make(const Inputs& in, int row, int column, Values* values) const {
    Glu::make(in, row, column, values, in.weight);
  }

  Slots slots;
};

struct WeightedGluGradient : GluGradient {
  struct Inputs : GluGradient::Inputs {
    int32_t source;
    float weight;
  };

  __device__ Inputs load(int row, int column) const {
    const int32_t source = __ldg(slots.sources + row);
    return {GluGradient::load(row, column), source, __ldg(slots.weights + source)};
  }

  // Half a warp has a tile's row.
  __device__ void make(const Inputs& in, int row, int column, Values* values) const {
    float along = GluGradient::make(in, row, column, values, in.weight);
    const unsigned half = 0xffffU << (threadIdx.x & kSquares);
#pragma unroll
    for (int distance = kSquares / 2; distance > 0; distance /= 2) along += __shfl_xor_sync(half, along, distance);
    if (column % kSide == 0) parts.row<float>(column / kSide)[in.source] = along;
  }

  Slots slots;
  Matrix parts;
};

static_assert(kSquares == 16);

}  // namespace spillway::fp8
