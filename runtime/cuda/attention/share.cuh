#pragma once

// A block's share of the attention, and what its warps do in all three kernels.

#include "runtime/cuda/attention/problem.h"
#include "runtime/cuda/tiles.cuh"

namespace spillway::attention {

using namespace mma;

// A block's shape. Each warp owns kBands bands of 16 tokens, and meets kPassing others at a time. Heads that are
// narrower than kWidth are filled up with zeros.
template <class T, int kHeadWidth, int kWarps, int kWarpBands, int kPassingTokens, int kBlocksAnSm = 1>
struct Tiling {
  using Element = T;
  static constexpr int kWidth = kHeadWidth;
  static constexpr int kBands = kWarpBands;
  static constexpr int kPassing = kPassingTokens;
  static constexpr int kBlocks = kBlocksAnSm;  // Bounds a thread's registers.
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kWarpTokens = 16 * kBands;
  static constexpr int kOwned = kWarps * kWarpTokens;
  static constexpr int kRowBytes = 2 * kWidth;
  static constexpr int kOwnedBytes = kOwned * kRowBytes;
  static constexpr int kPassingBytes = kPassing * kRowBytes;
};

// Over the four lanes that share a row.
__device__ inline float sum_of_row(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

__device__ inline float largest_of_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0U, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0U, value, 2));
}

// One head's tokens from `first` to the end of a row.
__device__ inline Corner tokens_of(const Problem& problem, const Heads& matrix, const Row& row, int head, int first) {
  return {matrix.data + (row.start + first) * matrix.stride + head * problem.head_size, matrix.stride,
          row.length - first, problem.head_size};
}

template <class Shape, int kTokens>
__device__ void start_tokens(uint32_t tile, const Corner& from) {
  start_tile<kTokens, Shape::kWidth, Shape::kThreads>(tile, from);
}

template <class Shape>
using Scores = Fragment<Shape::kBands, Shape::kPassing>;

template <class Shape>
using Sums = Fragment<Shape::kBands, Shape::kWidth>;

// The warp's own tokens * the passing ones^T
template <class Shape>
__device__ Scores<Shape> scores_of(uint32_t own, uint32_t passing) {
  Scores<Shape> scores;
  add_product<typename Shape::Element, Shape::kWidth>(scores, Operand<Shape::kWidth, true, false>(own),
                                                      Operand<Shape::kWidth, false, false>(passing));
  return scores;
}

// sums += weights * the passing tokens
template <class Shape>
__device__ void mix(Sums<Shape>& sums, const Scores<Shape>& weights, uint32_t passing) {
  add_weighted<typename Shape::Element>(sums, weights, Operand<Shape::kWidth, false, true>(passing));
}

// Which tokens a block owns, and which pass by: queries and their keys, or keys and their queries.
template <class Shape, bool kOwnsQueries>
struct Share {
  // Blocks start in the order of the grid, so those with the most work come first.
  __device__ explicit Share(const Problem& problem)
      : head(static_cast<int>(blockIdx.z * gridDim.x + blockIdx.x)),
        before(kOwnsQueries ? problem.behind : problem.ahead),
        after(kOwnsQueries ? problem.ahead : problem.behind) {
    const Problem::Tile tile = problem.tile(static_cast<int>(gridDim.y - 1 - blockIdx.y), Shape::kOwned);
    row = tile.row;
    first = (kOwnsQueries ? tile.level : (row.length - 1) / Shape::kOwned - tile.level) * Shape::kOwned;
    warp_first = first + warp() * Shape::kWarpTokens;
    begin = max(0, first - before) / Shape::kPassing * Shape::kPassing;
    end = min(row.length, first + Shape::kOwned + after);
  }

  // Whether any of the warp's tokens meets any of the tile that starts at `passing`.
  __device__ bool meets(int passing) const {
    return warp_first < row.length && passing - warp_first < Shape::kWarpTokens + after &&
           warp_first - passing < Shape::kPassing + before;
  }

  // Gives the pairs that do not meet a score of minus infinity. Most tiles have none.
  __device__ void mask(Scores<Shape>& scores, int passing) const {
    const int last = passing + Shape::kPassing - 1;
    if (last < row.length && last - warp_first <= after && warp_first + Shape::kWarpTokens - 1 - passing <= before)
      return;
    const int origin = passing + first_column();
    scores.for_each([&](float& score, int own, int column) {
      const int token = warp_first + scores.row_in_warp(own);
      if (column < token - before - origin || column > min(token + after, row.length - 1) - origin) score = -INFINITY;
    });
  }

  int head;
  int before, after;  // How far from an owned token those that it meets may lie.
  Row row;
  int first, warp_first;  // Of the owned tokens.
  int begin, end;         // Of the passing ones.
};

}  // namespace spillway::attention
