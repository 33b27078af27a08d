#include "chunks/checkpoint/piece.h"

#include <algorithm>

#include "chunks/checkpoint/checksum.h"

namespace spillway {
namespace {

// The tensor's element for one of the box's.
int64_t in_tensor(const Shape& shape, const Piece& piece, int64_t in_box) {
  int64_t index = 0;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    index += (piece.offset[axis] + in_box % piece.extent[axis]) * stride;
    in_box /= piece.extent[axis];
    stride *= shape[axis];
  }
  return index;
}

// How many elements of the box follow each other in the tensor.
int64_t line_length(const Shape& shape, const Piece& piece) {
  int64_t length = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    length *= piece.extent[axis];
    if (piece.extent[axis] != shape[axis]) break;
  }
  return length;
}

// The first element of the box, among the piece's, that is at `index` of the tensor or after it.
int64_t first_from(const Shape& shape, const Piece& piece, int64_t index) {
  int64_t low = piece.first;
  int64_t high = piece.first + piece.count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (in_tensor(shape, piece, middle) < index) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

uint64_t scrambled(int64_t index) { return checksum_of(std::as_bytes(std::span(&index, 1))); }

}  // namespace

bool Piece::fits(const Shape& shape) const {
  if (offset.size() != shape.size() || extent.size() != shape.size()) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (offset[axis] < 0 || extent[axis] < 1 || extent[axis] > shape[axis] - offset[axis]) return false;
  }
  return first >= 0 && count >= 1 && count <= element_count(extent) - first;
}

void for_each_run(const Shape& shape, const Piece& piece, int64_t begin, int64_t end,
                  const std::function<void(const PieceRun&)>& visit) {
  if (in_tensor(shape, piece, piece.first) >= end) return;
  if (in_tensor(shape, piece, piece.first + piece.count - 1) < begin) return;
  const int64_t line = line_length(shape, piece);
  const int64_t stop = first_from(shape, piece, end);
  for (int64_t at = first_from(shape, piece, begin); at < stop;) {
    const int64_t count = std::min(stop - at, line - at % line);
    visit({in_tensor(shape, piece, at), at - piece.first, count});
    at += count;
  }
}

// Runs tile a range just when every inner end is also a start. Then sums of scrambled ends and starts cancel, which
// spares sorting the millions of runs that column pieces have.
bool covers_once(const Shape& shape, std::span<const Piece> pieces) {
  const int64_t elements = element_count(shape);
  uint64_t balance = scrambled(0) - scrambled(elements);
  for (const Piece& piece : pieces) {
    for_each_run(shape, piece, 0, elements, [&](const PieceRun& run) {
      balance += scrambled(run.in_tensor + run.count) - scrambled(run.in_tensor);
    });
  }
  return balance == 0;
}

}  // namespace spillway
