#pragma once

// What cast_kernel can cast. Each rounds to bf16 first, so its codes are those of a cast of its wide result.

#include "runtime/cuda/fp8/tiles.cuh"
#include "runtime/cuda/sigmoid.cuh"
#include "runtime/kernels/glu.h"

namespace spillway::fp8 {

__device__ inline Values load_values(const Matrix& matrix, int row, int column) {
  return *reinterpret_cast<const Values*>(matrix.row<Bf16>(row) + column);
}

struct Stored {
  static constexpr int kParts = 1;
  static constexpr int kRowsAtOnce = 8;
  static constexpr int kBlocksAtOnce = 4;
  using Inputs = Values;

  __device__ Inputs load(int row, int column) const { return load_values(x, row, column); }
  __device__ void make(const Inputs& inputs, int /*row*/, int /*column*/, Values* values) const { values[0] = inputs; }

  Matrix x;
};

struct Decoded {
  static constexpr int kParts = 1;
  static constexpr int kRowsAtOnce = 8;
  static constexpr int kBlocksAtOnce = 4;
  using Code = Coded<Codes::kFp8>;

  struct Inputs {
    uint2 codes;
    float scale;
  };

  __device__ Inputs load(int row, int column) const {
    const int64_t index = first + row * x.cols + column;
    return {*reinterpret_cast<const uint2*>(x.data + Code::code_offset(index)), Code::scale(x.data, index)};
  }

  __device__ void make(const Inputs& in, int /*row*/, int /*column*/, Values* values) const {
#pragma unroll
    for (int i = 0; i < kWide; i += 2) {
      const float2 pair = two_values((i < 4 ? in.codes.x : in.codes.y) >> (i % 4 * 8));
      values[0].set_pair(i, pair.x * in.scale, pair.y * in.scale);
    }
  }

  // Of the low two codes.
  __device__ static float2 two_values(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
    return {widen(Fp16{static_cast<uint16_t>(halves)}), widen(Fp16{static_cast<uint16_t>(halves >> 16)})};
#else
    return {Code::value(codes & 0xffU), Code::value(codes >> 8 & 0xffU)};
#endif
  }

  Matrix x;
  int64_t first;
};

__device__ inline void store_if_wanted(const Values& values, const Matrix& matrix, int row, int column) {
  if (matrix.data != nullptr) *reinterpret_cast<Values*>(matrix.row<Bf16>(row) + column) = values;
}

// For a gating without a limit. Told so, the compiler drops arithmetic that would otherwise bound the pass.
__device__ inline Gated gated_at(Gating gating, const Values& gate, const Values& up, int i) {
  gating.limit = Gating{}.limit;
  return gated(gating, gate[i], up[i], Sigmoid<Bf16>{});
}

struct Glu {
  static constexpr int kParts = 1;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kBlocksAtOnce = 3;

  struct Inputs {
    Values gate, up;
  };

  __device__ Inputs load(int row, int column) const {
    return {load_values(gate_up, row, column), load_values(gate_up, row, column + gate_up.cols / 2)};
  }

  __device__ void make(const Inputs& in, int row, int column, Values* values, float weight = 1) const {
#pragma unroll
    for (int i = 0; i < kWide; i += 2) {
      values[0].set_pair(i, gated_at(gating, in.gate, in.up, i).value * weight,
                         gated_at(gating, in.gate, in.up, i + 1).value * weight);
    }
    store_if_wanted(values[0], out, row, column);
  }

  Gating gating;
  Matrix gate_up, out;
};

struct GluGradient {
  static constexpr int kParts = 2;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kBlocksAtOnce = 2;

  struct Inputs {
    Values gate, up, gradient;
  };

  __device__ Inputs load(int row, int column) const {
    return {load_values(gate_up, row, column), load_values(gate_up, row, column + out_gradient.cols),
            load_values(out_gradient, row, column)};
  }

  // Its third matrix is the gating's own result. Returns its part of the weight's gradient.
  __device__ float make(const Inputs& in, int row, int column, Values* values, float weight = 1) const {
    float along = 0;
#pragma unroll
    for (int i = 0; i < kWide; i += 2) {
      const Gated low = gated_at(gating, in.gate, in.up, i);
      const Gated high = gated_at(gating, in.gate, in.up, i + 1);
      const float2 gradient{in.gradient[i] * weight, in.gradient[i + 1] * weight};
      values[0].set_pair(i, gradient.x * low.by_gate, gradient.y * high.by_gate);
      values[1].set_pair(i, gradient.x * low.by_up, gradient.y * high.by_up);
      values[2].set_pair(i, low.value * weight, high.value * weight);
      along += in.gradient[i] * low.value + in.gradient[i + 1] * high.value;
    }
    store_if_wanted(values[0], gate_up_gradient, row, column);
    store_if_wanted(values[1], gate_up_gradient, row, column + out_gradient.cols);
    store_if_wanted(values[2], out, row, column);
    return along;
  }

  Gating gating;
  Matrix gate_up, out_gradient, gate_up_gradient, out;
};

// A gating's gradient that also casts the gating's result.
template <class Gradient>
struct Remaking : Gradient {
  Job remade;
};

}  // namespace spillway::fp8
