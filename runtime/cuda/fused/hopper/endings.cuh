#pragma once

// What becomes of a product's rounded sums, eight columns at a time.

#include "runtime/cuda/hopper/panels.cuh"
#include "runtime/cuda/sigmoid.cuh"

namespace spillway::fused {

// Eight values in bf16.
struct Piece {
  __device__ static Piece load(const Matrix& matrix, int row, int column) {
    return {__ldcs(reinterpret_cast<const uint4*>(matrix.row<Bf16>(row) + column))};
  }

  __device__ static Piece of(const float (&values)[kWide]) {
    const auto word = [&](int i) { return mma::pack<Bf16>(values[2 * i], values[2 * i + 1]); };
    return {{word(0), word(1), word(2), word(3)}};
  }

  __device__ void store(const Matrix& matrix, int row, int column) const {
    *reinterpret_cast<uint4*>(matrix.row<Bf16>(row) + column) = words;
  }

  __device__ float operator[](int i) const { return mma::wide::Square{{words.x, words.y, words.z, words.w}}[i]; }

  uint4 words;
};

__device__ inline void prefetch(const Matrix& matrix, int row, int column) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.row<Bf16>(row) + column));
}

struct Store {
  static constexpr int kSides = 1;
  using Fetched = Piece;

  __device__ void announce(int row, int column) const {
    if (addend.data != nullptr) prefetch(addend, row, column);
  }

  __device__ Piece fetch(int row, int column) const {
    return addend.data != nullptr ? Piece::load(addend, row, column) : Piece{};
  }

  __device__ void finish(int row, int column, const uint4 (&sums)[kSides], const Piece& added) const {
    Piece result{sums[0]};
    if (addend.data != nullptr) {
      float values[kWide];
#pragma unroll
      for (int i = 0; i < kWide; ++i) values[i] = result[i] + added[i];
      result = Piece::of(values);
    }
    result.store(out, row, column);
  }

  Matrix addend, out;
};

struct GatingEnding {
  Gating gating;
  Matrix gate_up, gated;
  int width;
};

struct Gate : GatingEnding {
  static constexpr int kSides = 2;
  struct Fetched {};

  __device__ void announce(int /*row*/, int /*column*/) const {}
  __device__ Fetched fetch(int /*row*/, int /*column*/) const { return {}; }

  __device__ void finish(int row, int column, const uint4 (&sums)[kSides], Fetched /*nothing*/) const {
    const Piece gates{sums[0]}, ups{sums[1]};
    if (gate_up.data != nullptr) {
      gates.store(gate_up, row, column);
      ups.store(gate_up, row, width + column);
    }
    if (gated.data == nullptr) return;
    float values[kWide];
#pragma unroll
    for (int i = 0; i < kWide; ++i) values[i] = simply_gated(gating, gates[i], ups[i]).value;
    Piece::of(values).store(gated, row, column);
  }
};

struct GateGradient : GatingEnding {
  static constexpr int kSides = 1;
  struct Fetched {
    Piece gates, ups;
  };

  __device__ void announce(int row, int column) const {
    prefetch(gate_up, row, column);
    prefetch(gate_up, row, width + column);
  }

  __device__ Fetched fetch(int row, int column) const {
    return {Piece::load(gate_up, row, column), Piece::load(gate_up, row, width + column)};
  }

  __device__ void finish(int row, int column, const uint4 (&sums)[kSides], const Fetched& stored) const {
    const Piece gradients{sums[0]};
    float of_gates[kWide], of_ups[kWide], values[kWide];
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const Gated own = simply_gated(gating, stored.gates[i], stored.ups[i]);
      of_gates[i] = gradients[i] * own.by_gate;
      of_ups[i] = gradients[i] * own.by_up;
      values[i] = own.value;
    }
    Piece::of(of_gates).store(gate_up, row, column);
    Piece::of(of_ups).store(gate_up, row, width + column);
    if (gated.data != nullptr) Piece::of(values).store(gated, row, column);
  }
};

}  // namespace spillway::fused
