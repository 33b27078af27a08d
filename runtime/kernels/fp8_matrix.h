#pragma once

#include <cstdint>

#include "runtime/base/fp8.h"
#include "runtime/base/matrix.h"

namespace spillway {

constexpr int64_t kFp8Grain = 16;  // Widths, strides and first columns are multiples of it.

// A row-major view of codes, which all have one scale. A null view stands for an operand that was left out.
struct Fp8Matrix {
  uint8_t* codes = nullptr;
  float* scale = nullptr;  // In device memory.
  Fp8Format format = Fp8Format::kE4m3;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = cols;

  explicit operator bool() const { return codes != nullptr; }

  Fp8Matrix row_range(int64_t first, int64_t count) const {
    return {codes + first * stride, scale, format, count, cols, stride};
  }

  Fp8Matrix columns(int64_t first, int64_t count) const { return {codes + first, scale, format, rows, count, stride}; }
};

// out = a * b^T + addend + bias. GPUs multiply fp8 only with the depth along the rows of both sides. At most one side
// is e5m2, and the addend may be `out` itself.
struct Fp8Product {
  Fp8Matrix a;
  Fp8Matrix b;
  Matrix out;
  Matrix addend;
  Matrix bias;
  bool long_sums = false;  // They move to fp32 on the way. Otherwise they may stay in the tensor cores' fewer bits.
};

}  // namespace spillway
