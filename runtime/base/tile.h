#pragma once

#include <algorithm>
#include <cstdint>

namespace spillway {

// A box of one of the user's tensors, seen as a matrix (a vector is one row), and where it lies in this rank's
// parameter. An element of the box has three indices, all row-major: in the tensor, in the box, and in the parameter.
struct Tile {
  int part = 0;
  int64_t tensor_cols = 0;
  int64_t row = 0;
  int64_t rows = 0;
  int64_t col = 0;
  int64_t cols = 0;
  int64_t offset = 0;  // Of its first element in the parameter,
  int64_t stride = 0;  // and from there to its next row.

  int64_t elements() const { return rows * cols; }
  int64_t in_tensor(int64_t in_box) const { return (row + in_box / cols) * tensor_cols + col + in_box % cols; }
  int64_t in_parameter(int64_t in_box) const { return offset + in_box / cols * stride + in_box % cols; }

  // How many of the box's elements come before that element.
  int64_t before_in_tensor(int64_t index) const { return before(index - row * tensor_cols - col, tensor_cols); }
  int64_t before_in_parameter(int64_t index) const { return before(index - offset, stride); }

  // Calls body(first, count) for runs that cover [begin, end) of the box and are contiguous under all three indices.
  template <class Body>
  void for_each_run(int64_t begin, int64_t end, const Body& body) const {
    const bool contiguous = cols == tensor_cols && cols == stride;
    for (int64_t count = 0; begin < end; begin += count) {
      count = contiguous ? end - begin : std::min(end - begin, cols - begin % cols);
      body(begin, count);
    }
  }

 private:
  int64_t before(int64_t distance, int64_t width) const {
    return distance <= 0 ? 0 : std::min(elements(), distance / width * cols + std::min(distance % width, cols));
  }
};

}  // namespace spillway
