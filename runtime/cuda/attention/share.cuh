#pragma once

// A block's share of the attention: which tokens it owns, and which pass by.

#include "runtime/cuda/attention/problem.h"
#include "runtime/cuda/tiles.cuh"

namespace spillway::attention {

using namespace mma;

// A block's shape. Each warp owns kBands bands of 16 tokens, and meets kPassing others at a time. Heads that are
// narrower than kWidth are filled up with zeros. Where a head's sums are too many for one warp's registers, kSlices
// warps own the same tokens, and each takes a slice of their columns.
template <class T, int kHeadWidth, int kWarps, int kWarpBands, int kPassingTokens, int kBlocksAnSm = 1,
          int kHeadSlices = 1>
struct Tiling {
  using Element = T;
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kBands = kWarpBands;
  static constexpr int kPassing = kPassingTokens;
  static constexpr int kBlocks = kBlocksAnSm;  // Bounds a thread's registers.
  static constexpr int kSlices = kHeadSlices;
  static constexpr int kSliceWidth = kWidth / kSlices;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kWarpTokens = 16 * kBands;
  static constexpr int kOwned = kWarps / kSlices * kWarpTokens;
  static constexpr int kRowBytes = 2 * kWidth;
  static constexpr int kPassingBytes = kPassing * kRowBytes;

  __device__ static int slice() { return warp() % kSlices; }
  __device__ static int first_of_warp() { return warp() / kSlices * kWarpTokens; }
};

template <class Shape>
using Scores = Fragment<Shape::kBands, Shape::kPassing>;

template <class Shape>
using Sums = Fragment<Shape::kBands, Shape::kSliceWidth>;

// One head's tokens from `first` to the end of a row.
__device__ inline Corner tokens_of(const Problem& problem, const Heads& matrix, const Row& row, int head, int first) {
  return {matrix.data + (row.start + first) * matrix.stride + head * problem.head_size, matrix.stride,
          row.length - first, problem.head_size};
}

// Blocks start in the order of the grid, which has all blocks of a tile and then those of the next.
template <class Shape>
__device__ Problem::Tile tile_of_block(const Problem& problem, int blocks_a_tile) {
  return problem.tile(static_cast<int>(blockIdx.x / blocks_a_tile), Shape::kOwned);
}

// Queries and their keys, or keys and their queries.
template <class Shape, bool kOwnsQueries>
struct Share {
  __device__ Share(const Problem& problem, const Problem::Tile& tile)
      : before(kOwnsQueries ? problem.behind : problem.ahead),
        after(kOwnsQueries ? problem.ahead : problem.behind),
        row(tile.row),
        first((kOwnsQueries ? tile.level : (row.length - 1) / Shape::kOwned - tile.level) * Shape::kOwned),
        warp_first(first + Shape::first_of_warp()),
        begin(max(0, first - before) / Shape::kPassing * Shape::kPassing),
        end(min(row.length, first + Shape::kOwned + after)) {}

  // Whether any of `count` owned tokens meets any of the tile that starts at `passing`.
  __device__ bool meets(int own, int count, int passing) const {
    return own < row.length && passing - own < count + after && own - passing < Shape::kPassing + before;
  }

  __device__ bool warp_meets(int passing) const { return meets(warp_first, Shape::kWarpTokens, passing); }

  // Gives the pairs that do not meet a score of minus infinity. Most tiles have none.
  __device__ void mask(Scores<Shape>& scores, int passing) const {
    const int last = passing + Shape::kPassing - 1;
    if (last < row.length && last - warp_first <= after && warp_first + Shape::kWarpTokens - 1 - passing <= before)
      return;
    const int origin = passing + first_column();
    scores.for_each([&](float& score, int own, int column) {
      const int token = token_of(own);
      if (column < token - before - origin || column > min(token + after, row.length - 1) - origin) score = -INFINITY;
    });
  }

  // Of one of this lane's rows in a fragment.
  __device__ int token_of(int own) const { return warp_first + Scores<Shape>::row_in_warp(own); }

  // One lane writes what belongs to a token as a whole.
  __device__ bool speaks_for(int own) const {
    return token_of(own) < row.length && first_column() == 0 && Shape::slice() == 0;
  }

  int before, after;  // How far from an owned token those that it meets may lie.
  Row row;
  int first, warp_first;  // Of the owned tokens.
  int begin, end;         // Of the passing ones.
};

// Writes a warp's results without shared memory. The four lanes of a row trade pairs until each has a whole piece.
template <class T, int kBands, int kColumns>
__device__ void store_directly(Fragment<kBands, kColumns>& sums, const Corner& to) {
#pragma unroll
  for (int row = 0; row < 2 * kBands; ++row) {
    const int token = sums.row_in_warp(row);
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack<T>(sums(row, column + 8 * i), sums(row, column + 8 * i + 1));
#pragma unroll
      for (int trade = 0; trade < 4; ++trade) {
        const int distance = 1 + trade / 2;
        const int low = trade < 2 ? 2 * trade : trade - 2;
        const bool upper = (lane() & distance) != 0;
        const uint32_t got = __shfl_xor_sync(~0U, upper ? pairs[low] : pairs[low + distance], distance);
        pairs[low] = upper ? got : pairs[low];
        pairs[low + distance] = upper ? pairs[low + distance] : got;
      }
      const int own = column + 4 * first_column();
      if (token < to.rows && own < to.cols) {
        *reinterpret_cast<uint4*>(to.data + token * to.stride + own) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}

}  // namespace spillway::attention
