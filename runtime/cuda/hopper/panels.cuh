#pragma once

// A warp's 16 rows of a panel, between its registers, shared memory and the device's memory.

#include "runtime/cuda/hopper/wide_tiles.cuh"

namespace spillway::mma::wide {

// 16 columns in bf16, as a lane has them: the upper and the lower row of the first eight, and then of the others.
struct Square {
  __device__ static Square of(const Sums& sums, int square) {
    Square rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rounded.words[i] = pack<Bf16>(sum_at(sums, square, 2 * i), sum_at(sums, square, 2 * i + 1));
    return rounded;
  }

  __device__ static float sum_at(const Sums& sums, int square, int i) { return sums.at[0][2 * square + i / 4][i % 4]; }
  __device__ static int row_of(int i) { return i / 2 % 2; }

  __device__ static Square load(uint32_t panel, int square) {
    Square loaded;
    load_matrices<false>(loaded.words, panel + place_of<kPanelWidth>(lane() % 16, 2 * square + lane() / 16));
    return loaded;
  }

  __device__ float operator[](int i) const {
    return float_from(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff0000U);
  }

  __device__ void store(uint32_t panel, int square) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     panel + place_of<kPanelWidth>(lane() % 16, 2 * square + lane() / 16)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  // The group's four panels form a square, in which the warp's rows become columns.
  __device__ void store_transposed(uint32_t first_panel, int square) const {
    const int row = 16 * square + lane() / 16 * 8 + lane() % 8;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     first_panel + place_of<kPanelWidth>(row, warp() % 4 * 2 + lane() / 8 % 2)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }

  uint32_t words[4];
};

constexpr int kSquares = kPanelWidth / 16;  // Of a panel.

// A lane's part of a panel on its way out: a piece of every fourth row.
struct Pieces {
  __device__ explicit Pieces(uint32_t panel) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = load_shared(panel + place_of<kPanelWidth>(row(i), lane() % 8));
    __syncwarp();
  }

  __device__ static int row(int i) { return 4 * i + lane() / 8; }

  __device__ static uint4* place(const Matrix& matrix, int first_row, int column, int i) {
    return reinterpret_cast<uint4*>(matrix.row<Bf16>(first_row + row(i)) + column) + lane() % 8;
  }

  __device__ void store(const Matrix& matrix, int first_row, int column, int rows) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row(i) < rows) *place(matrix, first_row, column, i) = at[i];
    }
  }

  uint4 at[4];
};

}  // namespace spillway::mma::wide
