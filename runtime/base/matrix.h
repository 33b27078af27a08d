#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/base/dtype.h"
#include "runtime/base/random.h"

namespace spillway {

// A row-major view. It owns nothing, and a null view stands for an operand that was left out.
struct Matrix {
  std::byte* data = nullptr;
  DType type = DType::kFp32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = cols;  // Elements from one row to the next.

  explicit operator bool() const { return data != nullptr; }
  int64_t bytes() const { return rows * stride * size_of(type); }

  template <class T>
  SPILLWAY_INLINE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }

  Matrix row_range(int64_t first, int64_t count) const {
    return {data ? data + first * stride * size_of(type) : nullptr, type, count, cols, stride};
  }

  Matrix columns(int64_t first, int64_t count) const {
    return {data ? data + first * size_of(type) : nullptr, type, rows, count, stride};
  }
};

// Where a weight's gradient goes: written afresh, or added to what is there. 16-bit sums round stochastically.
struct GradientSink {
  Matrix values;
  bool accumulate = false;
  RandomKey key;

  explicit operator bool() const { return static_cast<bool>(values); }
};

}  // namespace spillway
