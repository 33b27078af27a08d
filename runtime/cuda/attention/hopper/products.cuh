#pragma once

// Attention's two kinds of product.

#include "runtime/cuda/hopper/group_products.cuh"

namespace spillway::attention::hopper {

using namespace mma;

// scores = left * right^T
template <class T, int kDepth, int kLeftRows, int kColumns>
__device__ void start_scores(Fragment<1, kColumns>& scores, TileView<kLeftRows> left, TileView<kColumns> right) {
  begin_product();
  start_step<T, kColumns, false>(scores.at[0], left.at(0, 0), right.at(0, 0));
#pragma unroll
  for (int depth = 16; depth < kDepth; depth += 16) {
    start_step<T, kColumns, true>(scores.at[0], left.at(0, depth), right.at(0, depth));
  }
  commit_product();
}

// sums += weights * right. The weights are rounded to T.
template <class T, int kColumns, int kDepth>
__device__ void start_mixing(Fragment<1, kColumns>& sums, const Fragment<1, kDepth>& weights, TileView<kDepth> right) {
  constexpr int kAtOnce = kColumns < 128 ? kColumns : 128;
  uint32_t squares[kDepth / 16][4];
#pragma unroll
  for (int i = 0; i < kDepth / 4; ++i) {
    const float(&pairs)[4] = weights.at[0][i / 2];
    squares[i / 4][i % 4] = pack<T>(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
    asm volatile("" : "+r"(squares[i / 4][i % 4])::"memory");
  }
  pin(sums);
  begin_product();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kAtOnce) {
      start_step<T, kAtOnce>(sums.at[0] + column / 8, squares[depth / 16], right.at(depth, column));
    }
  }
  commit_product();
}

}  // namespace spillway::attention::hopper
