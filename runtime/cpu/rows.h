#pragma once

#include <algorithm>

#include "runtime/base/matrix.h"
#include "runtime/host/parallel.h"

namespace spillway {

// Calls body(T{}, row) for each of `rows` rows that cost about `width` elements each, in parallel.
template <class Body>
void for_each_row(DType type, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kElementsABlock = 16384;
  with_type(type, [&](auto element) {
    parallel_blocks(rows, ceil_div(kElementsABlock, std::max<int64_t>(width, 1)), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) body(element, row);
    });
  });
}

template <class Body>
void for_each_row(const Matrix& matrix, const Body& body) {
  for_each_row(matrix.type, matrix.rows, matrix.cols, body);
}

}  // namespace spillway
