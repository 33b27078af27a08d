#pragma once

#include <functional>
#include <span>

#include "runtime/base/tensor_source.h"

namespace spillway {

// What one rank holds of a tensor: a row-major run within a box. Tensor parallelism cuts boxes, and ZeRO cuts runs.
struct Piece {
  Shape offset;  // Of the box, in the whole tensor's coordinates.
  Shape extent;
  int64_t first = 0;  // Within the box.
  int64_t count = 0;

  static Piece whole(const Shape& shape) { return {Shape(shape.size()), shape, 0, element_count(shape)}; }

  // It is not empty, and lies within a tensor of this shape.
  bool fits(const Shape& shape) const;

  bool operator==(const Piece&) const = default;
};

// Elements that are neighbours both in the tensor and in the piece.
struct PieceRun {
  int64_t in_tensor = 0;
  int64_t in_piece = 0;
  int64_t count = 0;
};

// Visits, in ascending order, what the piece has of the tensor's elements [begin, end).
void for_each_run(const Shape& shape, const Piece& piece, int64_t begin, int64_t end,
                  const std::function<void(const PieceRun&)>& visit);

// Whether each element of the tensor is in exactly one of the pieces, which all fit it.
bool covers_once(const Shape& shape, std::span<const Piece> pieces);

}  // namespace spillway
