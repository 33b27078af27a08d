#pragma once

// Matrices of 16 x 16 in a warp's registers, and the two ways in which they lie in shared memory.

#include "runtime/cuda/delta/instructions.cuh"
#include "runtime/kernels/delta_net.h"

namespace spillway::delta {

constexpr int kHead = ChunkedDeltaKernels::kHeadSize;
constexpr int kBands = kDeltaChunk / 16;  // Squares along a chunk,
constexpr int kDepths = kHead / 16;       // and along a head.

__device__ inline int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / 32); }

// A lane has a pair of neighbours in each quarter of a square. The quarters count downwards first.
__device__ inline int row_of(int quarter) { return quarter % 2 * 8 + lane() / 4; }
__device__ inline int column_of(int quarter) { return quarter / 2 * 8 + lane() % 4 * 2; }

// Sums over the lanes whose numbers differ only in the bits from kLowest up to, but without, kEnd.
template <int kLowest, int kEnd>
__device__ float sum_lanes(float value) {
#pragma unroll
  for (int distance = kLowest; distance < kEnd; distance *= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

template <class T>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) return {float_from(pair << 16), float_from(pair & 0xffff0000U)};
  return {widen(T{static_cast<uint16_t>(pair)}), widen(T{static_cast<uint16_t>(pair >> 16)})};
}

struct Square {
  uint32_t at[4];
};

__device__ inline Square transposed(const Square& x) {
  return {{transposed(x.at[0]), transposed(x.at[2]), transposed(x.at[1]), transposed(x.at[3])}};
}

// A square in fp32.
struct Sums {
  float at[2][4] = {};

  __device__ float& operator()(int quarter, int i) { return at[quarter / 2][quarter % 2 * 2 + i]; }
  __device__ float operator()(int quarter, int i) const { return at[quarter / 2][quarter % 2 * 2 + i]; }

  // Calls body(element, quarter, i) for the two elements i of each pair.
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int element = 0; element < 8; ++element) body((*this)(element / 2, element % 2), element / 2, element % 2);
  }

  // += left * right^T
  template <class T>
  __device__ void add(const Square& left, const Square& right) {
    mma::multiply_add<T>(at[0], left.at, right.at[0], right.at[2]);
    mma::multiply_add<T>(at[1], left.at, right.at[1], right.at[3]);
  }

  template <class T>
  __device__ Square rounded() const {
    return {{mma::pack<T>(at[0][0], at[0][1]), mma::pack<T>(at[0][2], at[0][3]), mma::pack<T>(at[1][0], at[1][1]),
             mma::pack<T>(at[1][2], at[1][3])}};
  }
};

template <class T>
__device__ Sums widened(const Square& square) {
  Sums sums;
  sums.for_each([&](float& x, int quarter, int i) {
    const float2 pair = unpack<T>(square.at[quarter]);
    x = i == 0 ? pair.x : pair.y;
  });
  return sums;
}

// A lane's part of 16 floats in shared memory, one for each column of a square.
struct Columns {
  __device__ explicit Columns(uint32_t address)
      : pairs{in_shared<float2>(address)[lane() % 4], in_shared<float2>(address)[4 + lane() % 4]} {}

  __device__ float operator()(int quarter, int i) const { return i == 0 ? pairs[quarter / 2].x : pairs[quarter / 2].y; }

  float2 pairs[2];
};

__device__ inline Sums operator*(Sums sums, const Columns& factors) {
  sums.for_each([&](float& x, int quarter, int i) { x *= factors(quarter, i); });
  return sums;
}

// For which side of Sums::add a square is read, and whether it is transposed on the way. The side changes no value: it
// orders the registers as the instruction needs them.
enum Reading : uint8_t { kLeft, kRight, kLeftTransposed, kRightTransposed };

template <Reading kReading>
struct Reader {
  static constexpr bool kAcrossFirst = kReading == kRight || kReading == kLeftTransposed;

  // The eight elements of the stored square whose address this lane gives.
  __device__ static int row() { return (kAcrossFirst ? lane() / 16 : lane() / 8 % 2) * 8 + lane() % 8; }
  __device__ static int piece() { return kAcrossFirst ? lane() / 8 % 2 : lane() / 16; }

  __device__ static Square read(uint32_t address) {
    Square x;
    mma::load_matrices<kReading >= kLeftTransposed>(x.at, address);
    return kReading % 2 == 0 ? x : Square{{x.at[0], x.at[2], x.at[1], x.at[3]}};
  }
};

// Squares that only these kernels read lie as registers have them, a quarter after another.
constexpr int kSquareBytes = 512;

__device__ inline void store_square(void* squares, int index, const Square& square) {
#pragma unroll
  for (int i = 0; i < 4; ++i) static_cast<uint32_t*>(squares)[(4 * index + i) * 32 + lane()] = square.at[i];
}

template <Reading kReading>
__device__ Square read_square(uint32_t squares, int index) {
  using From = Reader<kReading>;
  return From::read(squares + (From::piece() * 16 + From::row()) * 16 + index * kSquareBytes);
}

// The squares of a chunk's lower triangle.
constexpr int kLowerSquares = kBands * (kBands + 1) / 2;
constexpr int lower(int down, int across) { return down * (down + 1) / 2 + across; }

// The whole block starts to copy bytes to shared memory, or zeros if not `real`.
template <int kBytes, int kThreads>
__device__ void start_bytes(uint32_t to, const std::byte* from, bool real = true) {
#pragma unroll
  for (int first = 0; first < kBytes; first += 16 * kThreads) {
    const int at = first + 16 * static_cast<int>(threadIdx.x);
    if (first + 16 * kThreads <= kBytes || at < kBytes) mma::start_copy<16>(to + at, from + at, real);
  }
}

// Some columns of a chunk's tokens in shared memory, from a multiple of 128 bytes on.
template <int kWidth>
struct Tile {
  static constexpr int kBytes = 2 * kDeltaChunk * kWidth;
  static constexpr int kPieces = kWidth / 8;

  // Pieces swap places, so that those of eight rows fall into different banks.
  __device__ static uint32_t place(int row, int piece) {
    return row * 2 * kWidth + (piece ^ (kWidth == 32 ? row / 2 % 4 : row % 8)) * 16;
  }

  template <Reading kReading>
  __device__ Square read(int down, int across) const {
    using From = Reader<kReading>;
    return From::read(address + (place(From::row(), From::piece()) ^ across % 4 * 32) + across / 4 * 128 +
                      down * 32 * kWidth);
  }

  __device__ void write(int down, int across, const Square& square) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t piece = address + place(lane() / 4, 2 * across + i / 2) + (2 * down + i % 2) * 16 * kWidth;
      in_shared<uint32_t>(piece)[lane() % 4] = square.at[i];
    }
  }

  // Calls body(address in the tile, address in the matrix, whether the chunk has that row) for this thread's pieces.
  template <int kThreads, class Body>
  __device__ void for_each_piece(const Matrix& matrix, DeltaChunk chunk, int64_t column, const Body& body) const {
    constexpr int kAtOnce = kThreads / kPieces;
    const auto row = static_cast<int>(threadIdx.x / kPieces);
    const auto piece = static_cast<int>(threadIdx.x % kPieces);
    uint16_t* elements = matrix.row<uint16_t>(chunk.first + row) + column + 8 * piece;
#pragma unroll
    for (int i = 0; i < kDeltaChunk; i += kAtOnce, elements += kAtOnce * matrix.stride) {
      body(address + place(row + i % 8, piece) + i / 8 * 16 * kWidth, elements, row + i < chunk.length);
    }
  }

  // By the whole block. Rows beyond the chunk are zeros.
  template <int kThreads>
  __device__ void start_load(const Matrix& matrix, DeltaChunk chunk, int64_t column) const {
    for_each_piece<kThreads>(matrix, chunk, column,
                             [](uint32_t to, const uint16_t* from, bool real) { mma::start_copy<16>(to, from, real); });
  }

  template <int kThreads>
  __device__ void store(const Matrix& matrix, DeltaChunk chunk, int64_t column) const {
    for_each_piece<kThreads>(matrix, chunk, column, [](uint32_t from, uint16_t* to, bool real) {
      if (real) *reinterpret_cast<uint4*>(to) = *in_shared<uint4>(from);
    });
  }

  uint32_t address;
};

using HeadTile = Tile<kHead>;

}  // namespace spillway::delta
