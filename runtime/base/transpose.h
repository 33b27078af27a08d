#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "runtime/base/numeric.h"

namespace spillway {

// The elements from `first` on of the transpose of a row-major matrix in host memory.
template <class T>
void read_transposed(const T* matrix, int64_t rows, int64_t cols, int64_t first, std::span<float> out) {
  constexpr int64_t kRowsAtOnce = 32;  // Their cache lines serve the next columns too.
  const int64_t end = first + std::ssize(out);
  for (int64_t band = 0; band < rows; band += kRowsAtOnce) {
    for (int64_t col = first / rows; col * rows < end; ++col) {
      const int64_t last = std::min({band + kRowsAtOnce, rows, end - col * rows});
      for (int64_t row = std::max(band, first - col * rows); row < last; ++row) {
        out[col * rows + row - first] = widen(matrix[row * cols + col]);
      }
    }
  }
}

}  // namespace spillway
