#pragma once

// What the attention's kernels are given, and how they share it among their blocks.
//
// A block owns some tokens of one row and one head, whose results it sums in registers, and the tokens that they meet
// pass through its shared memory. Nothing is added from two blocks, so the bits depend on the row alone.

#include <algorithm>
#include <cmath>
#include <functional>

#include "runtime/kernels/attention.h"

namespace spillway::attention {

// One matrix's heads, side by side.
struct Heads {
  uint16_t* data = nullptr;
  int64_t stride = 0;
};

struct Row {
  int length = 0;
  int start = 0;

  auto operator<=>(const Row&) const = default;
};

// What the gradient of a query's scores needs of its whole row.
struct alignas(8) QuerySummary {
  float log_sum;  // To base 2.
  float mean;     // Of the probabilities' gradients, weighted by the probabilities.
};

constexpr float kLog2OfE = 1.44269504F;

inline int largest_divisor(int number, int at_most) {
  int divisor = std::clamp(at_most, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

struct Problem {
  static constexpr int kUnbounded = 1 << 30;

  explicit Problem(const AttentionPiece& piece)
      : statistics(piece.statistics.row<float>(0)),
        summaries(reinterpret_cast<QuerySummary*>(piece.workspace.data())),
        sinks(piece.sinks.data),
        sink_terms(piece.sink_terms.row<float>(0)),
        tokens(static_cast<int>(piece.qkv.rows)),
        heads(piece.shape.heads),
        group(piece.shape.heads / piece.shape.kv_heads),
        head_size(piece.shape.head_size),
        ahead(piece.shape.causal ? 0 : kUnbounded),
        behind(piece.shape.window > 0 ? std::min(piece.shape.window - 1, kUnbounded) : kUnbounded),
        scale(piece.shape.score_scale()),
        row_count(static_cast<int>(piece.row_starts.size() - 1)) {
    const auto from = [](const Matrix& matrix, int64_t column) {
      return Heads{matrix.columns(column, 0).row<uint16_t>(0), matrix.stride};
    };
    const int64_t keys_at = piece.shape.query_width();
    const int64_t values_at = keys_at + piece.shape.key_width();
    q = from(piece.qkv, 0);
    k = from(piece.qkv, keys_at);
    v = from(piece.qkv, values_at);
    out = from(piece.out, 0);
    d_q = from(piece.qkv_gradient, 0);
    d_k = from(piece.qkv_gradient, keys_at);
    d_v = from(piece.qkv_gradient, values_at);
    d_out = from(piece.out_gradient, 0);
    for (int i = 0; i < row_count; ++i) {
      rows[i] = {piece.row_starts[i + 1] - piece.row_starts[i], piece.row_starts[i] - piece.row_starts[0]};
    }
    std::sort(rows, rows + row_count, std::greater());
  }

  SPILLWAY_INLINE int tiles_in(int row, int size) const { return (rows[row].length + size - 1) / size; }

  int tiles(int size) const {
    int count = 0;
    for (int row = 0; row < row_count; ++row) count += tiles_in(row, size);
    return count;
  }

  struct Tile {
    Row row;
    int level;  // The row has this many tiles with less work.
  };

  // Counts the tiles row by row, so that neighbours find in the cache what passes them all, and from the most work
  // down.
  SPILLWAY_INLINE Tile tile(int index, int size) const {
    for (int row = 0;; ++row) {
      index -= tiles_in(row, size);
      if (index < 0) return {rows[row], -1 - index};
    }
  }

  // To base 2. Where there is none, it is one that takes no share.
  template <class T>
  SPILLWAY_INLINE float sink(int head) const {
    return sinks != nullptr ? widen(static_cast<const T*>(sinks)[head]) * kLog2OfE : -INFINITY;
  }

  Heads q, k, v, out, d_q, d_k, d_v, d_out;
  float* statistics;        // Tokens x heads: the natural logarithm of the sum of the scores' exponentials.
  QuerySummary* summaries;  // Heads x tokens.
  const void* sinks;
  float* sink_terms;  // Tokens x heads.
  int tokens, heads, group, head_size;
  int ahead, behind;  // How far from a query its keys may lie.
  float scale;
  int together = 1;  // The heads whose blocks follow each other, or that one block takes in turn. A launch sets it.
  int row_count;
  Row rows[kMostRowsAPiece];  // The longest first. NOLINT(modernize-avoid-c-arrays): kernels read it.
};

}  // namespace spillway::attention
