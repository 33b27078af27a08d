#pragma once

// Tiles of 16-bit matrices on their way from the device's memory through shared memory to a warp's registers, and back.

#include "runtime/cuda/tensor_cores.cuh"

namespace spillway::mma {

__device__ inline int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / 32); }

// A warp's fp32 matrix, as the tensor cores spread it over the lanes. A lane has two columns of every eight, in two
// rows of each band.
template <int kBands, int kColumns>
struct Fragment {
  static constexpr int kRows = 2 * kBands;  // Of one lane.

  float at[kBands][kColumns / 8][4] = {};

  __device__ static int row_in_warp(int row) { return 8 * row + lane() / 4; }

  // Calls body(value, row, column), where the row counts the lane's own, and the column leaves out first_column().
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) body((*this)(row, i / 2 * 8 + i % 2), row, i / 2 * 8 + i % 2);
    }
  }

  __device__ float& operator()(int row, int column) { return at[row / 2][column / 8][row % 2 * 2 + column % 2]; }
};

__device__ inline int first_column() { return lane() % 4 * 2; }

// What is left of a matrix from some element on. Rows are aligned to pieces of 16 bytes, and hold whole ones.
struct Corner {
  __device__ Corner from(int row, int column) const {
    return {data + row * stride + column, stride, rows - row, cols - column};
  }

  uint16_t* data;
  int64_t stride;
  int rows, cols;
};

// Where a row's piece lies in a tile. Pieces swap places, so that those of eight rows fall into different banks.
template <int kWidth>
__device__ uint32_t place_of(int row, int piece) {
  static_assert(kWidth % 64 == 0);
  return row * 2 * kWidth + (piece ^ row % 8) * 16;
}

// The whole block starts to copy a tile, with zeros beyond the matrix. A tile starts at a multiple of 128 bytes.
template <int kRows, int kWidth, int kThreads>
__device__ void start_tile(uint32_t tile, const Corner& from) {
  constexpr int kPieces = kWidth / 8;
  constexpr int kAtOnce = kThreads / kPieces;
  static_assert(kRows % kAtOnce == 0);
  const auto first = static_cast<int>(threadIdx.x / kPieces);
  const auto piece = static_cast<int>(threadIdx.x % kPieces);
  const int rows = 8 * piece < from.cols ? from.rows : 0;
  const uint16_t* source = from.data + first * from.stride + 8 * piece;
#pragma unroll
  for (int i = 0; i < kRows; i += kAtOnce, source += kAtOnce * from.stride) {
    start_copy<16>(tile + place_of<kWidth>(first + i % 8, piece) + i / 8 * 16 * kWidth, source, first + i < rows);
  }
}

// One side of a product in a tile, read in squares of 16 x 16. The depth is what the product sums over.
template <int kWidth, bool kIsLeft, bool kDepthRunsDown>
class Operand {
 public:
  __device__ explicit Operand(uint32_t tile)
      : lanes_(tile + (kIsLeft != kDepthRunsDown ? place_of<kWidth>(lane() % 16, lane() / 16)
                                                 : place_of<kWidth>(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2))) {}

  __device__ void load(uint32_t (&square)[4], int index, int depth) const {
    const int down = kDepthRunsDown ? depth : index;
    const int across = kDepthRunsDown ? index : depth;
    load_matrices<kDepthRunsDown>(square, (lanes_ ^ across % 4 * 32) + across / 4 * 128 + down * 32 * kWidth);
  }

 private:
  uint32_t lanes_;
};

// sums += left * right, for one square of depth.
template <class T, int kBands, int kColumns, class Right>
__device__ void add_squares(Fragment<kBands, kColumns>& sums, const uint32_t (&left)[kBands][4], const Right& right,
                            int depth) {
#pragma unroll
  for (int i = 0; i < kColumns / 16; ++i) {
    uint32_t square[4];
    right.load(square, i, depth);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      multiply_add<T>(sums.at[band][2 * i], left[band], square[0], square[1]);
      multiply_add<T>(sums.at[band][2 * i + 1], left[band], square[2], square[3]);
    }
  }
}

template <class T, int kDepth, int kBands, int kColumns, class Left, class Right>
__device__ void add_product(Fragment<kBands, kColumns>& sums, const Left& left, const Right& right) {
#pragma unroll
  for (int depth = 0; depth < kDepth / 16; ++depth) {
    uint32_t squares[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) left.load(squares[band], band, depth);
    add_squares<T>(sums, squares, right, depth);
  }
}

// The left side is rounded to T.
template <class T, int kDepth, int kBands, int kColumns, class Right>
__device__ void add_weighted(Fragment<kBands, kColumns>& sums, const Fragment<kBands, kDepth>& left,
                             const Right& right) {
#pragma unroll
  for (int depth = 0; depth < kDepth / 16; ++depth) {
    uint32_t squares[kBands][4];
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const float(&pairs)[4] = left.at[i / 4][2 * depth + i % 4 / 2];
      squares[i / 4][i % 4] = pack<T>(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
    }
    add_squares<T>(sums, squares, right, depth);
  }
}

// Writes a warp's results. They pass through a tile that only this warp uses, to leave a piece at a time.
template <class T, int kBands, int kColumns>
__device__ void store(Fragment<kBands, kColumns>& sums, uint32_t tile, const Corner& to) {
  constexpr int kPieces = kColumns / 8;
  __syncwarp();
  sums.for_each([&](float value, int row, int column) {
    if (column % 2 != 0) return;
    store_shared(tile + place_of<kColumns>(sums.row_in_warp(row), column / 8) + 2 * first_column(),
                 pack<T>(value, sums(row, column + 1)));
  });
  __syncwarp();
  const int piece = lane() % kPieces;
  if (8 * piece >= to.cols) return;
#pragma unroll 4
  for (int row = lane() / kPieces; row < min(16 * kBands, to.rows); row += 32 / kPieces) {
    *reinterpret_cast<uint4*>(to.data + row * to.stride + 8 * piece) =
        load_shared(tile + place_of<kColumns>(row, piece));
  }
}

}  // namespace spillway::mma
