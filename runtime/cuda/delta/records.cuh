#pragma once

// The delta rule a chunk at a time. Rows of Q, K and V are a chunk's tokens, S is the state before it, and gamma sums
// the logarithms of the decay from its start. With D[i][j] = exp(gamma[i] - gamma[j]) for j <= i, and 0 otherwise:
//
//   W = (I + beta * below the diagonal(D . K K^T))^-1 * beta      P = D . Q K^T
//   U = W (V - from_start * K S)                                  what each token writes
//   O = from_start * Q S + P U
//   S' = from_start[last] * S + K^T (to_end * U)
//
// where from_start = exp(gamma) and to_end = exp(gamma[last] - gamma). No exponent is positive. This file makes what
// does not depend on S, for all chunks at once.

#include "runtime/cuda/delta/squares.cuh"

namespace spillway::delta {

// Where the parts of a chunk's record lie, in bytes. Each value head has one.
struct Record {
  static constexpr int kSolver = 0;                                              // W
  static constexpr int kScores = kLowerSquares * kSquareBytes;                   // P
  static constexpr int kScalars = 2 * kLowerSquares * kSquareBytes;              // These, a float a token:
  static constexpr int kGamma = 0, kFromStart = 256, kToEnd = 512, kBeta = 768;  // gamma is to the base 2.
  static constexpr int kScalarBytes = 1024;
};
static_assert(Record::kScalars + Record::kScalarBytes == ChunkedDeltaKernels::kRecordBytes);

constexpr int kStateBytes = 2 * kHead * kHead;  // As squares of S^T, row after row.

// The workspace. The forward pass has only records.
struct Room {
  __device__ int64_t index(int chunk_or_slot, int head) const { return chunk_or_slot * heads + head; }
  __device__ std::byte* record(int chunk, int head) const {
    return records + index(chunk, head) * ChunkedDeltaKernels::kRecordBytes;
  }

  int heads;
  std::byte* records;
  std::byte* terms;
  std::byte* states;           // Before the chunks that have tokens before them,
  std::byte* state_gradients;  // and after those that have tokens after them.
  Matrix written;              // U
};

// The sum of `value` over the lanes before this one.
__device__ inline float sum_before(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0U, value, distance);
    if (lane() >= distance) value += earlier;
  }
  const float earlier = __shfl_up_sync(~0U, value, 1);
  return lane() > 0 ? earlier : 0;
}

// D, from a record's scalars in shared memory.
__device__ inline Sums decays(uint32_t scalars, int down, int across) {
  const float* of_rows = in_shared<float>(scalars + Record::kGamma) + 16 * down;
  const Columns of_columns(scalars + Record::kGamma + 64 * across);
  Sums decays;
  decays.for_each([&](float& x, int quarter, int i) {
    const bool seen = across < down || column_of(quarter) + i <= row_of(quarter);
    x = seen ? mma::power_of_two(fminf(of_rows[row_of(quarter)] - of_columns(quarter, i), 0)) : 0;
  });
  return decays;
}

// A lane has two neighbouring tokens. Those beyond the chunk neither decay nor write.
template <class T>
__device__ void make_scalars(const DeltaPiece& piece, DeltaChunk chunk, int head, std::byte* record, uint32_t shared) {
  constexpr float kLog2E = 1.44269504F;
  // A decay beyond this is zero in fp32 anyway, and would cost the differences of gamma their digits.
  constexpr float kSteepest = -160;
  float2 beta{};
  float2 gamma{};
  const auto read = [&](int token, float& its_beta, float& its_gamma) {
    const DeltaGates gates = DeltaGates::of<T>(piece, chunk.first + min(token, chunk.length - 1), head);
    const float power = gates.log_decay * kLog2E;
    its_beta = token < chunk.length ? gates.beta : 0;
    its_gamma = token < chunk.length ? (power < kSteepest ? kSteepest : power) : 0;
  };
  read(2 * lane(), beta.x, gamma.x);
  read(2 * lane() + 1, beta.y, gamma.y);
  gamma.x += sum_before(gamma.x + gamma.y);
  gamma.y += gamma.x;
  const float last = __shfl_sync(~0U, gamma.y, 31);
  const auto put = [&](int part, float2 values) {
    reinterpret_cast<float2*>(record + Record::kScalars + part)[lane()] = values;
    in_shared<float2>(shared + part)[lane()] = values;
  };
  put(Record::kGamma, gamma);
  put(Record::kFromStart, {mma::power_of_two(gamma.x), mma::power_of_two(gamma.y)});
  put(Record::kToEnd, {mma::power_of_two(last - gamma.x), mma::power_of_two(last - gamma.y)});
  put(Record::kBeta, beta);
}

// D . left K^T
template <class T>
__device__ void decayed_products(Sums (&sums)[kLowerSquares], HeadTile left, HeadTile keys, uint32_t scalars) {
#pragma unroll 2
  for (int depth = 0; depth < kDepths; ++depth) {
    Square right[kBands];
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      right[i] = keys.read<kRight>(i, depth);
      const Square rows = left.read<kLeft>(i, depth);
#pragma unroll
      for (int j = 0; j <= i; ++j) sums[lower(i, j)].add<T>(rows, right[j]);
    }
  }
#pragma unroll
  for (int i = 0; i < kBands; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      const Sums factors = decays(scalars, i, j);
      sums[lower(i, j)].for_each([&](float& x, int quarter, int k) { x *= factors(quarter, k); });
    }
  }
}

// (I - N)^-1, for what lies below the diagonal of N. The inverses of blocks on the diagonal are joined two by two,
// which unlike a power series never exceeds 1. So fp16 serves, with three more bits than bf16.
__device__ inline Sums inverse_of_square(const Sums& n) {
  const auto joints = [&](int size) {
    Sums joints = n;
    joints.for_each([&](float& x, int quarter, int i) {
      const int row = row_of(quarter);
      const int column = column_of(quarter) + i;
      if (column >= row || (row ^ column) / size != 1) x = 0;
    });
    return joints;
  };
  Sums inverse = joints(1);
  inverse.for_each([&](float& x, int quarter, int i) { x = row_of(quarter) == column_of(quarter) + i ? 1 : x; });
#pragma unroll
  for (int size = 2; size < 16; size *= 2) {
    const Square blocks = inverse.rounded<Fp16>();
    Sums half;
    half.add<Fp16>(transposed(blocks), joints(size).rounded<Fp16>());
    inverse.add<Fp16>(blocks, half.rounded<Fp16>());
  }
  return inverse;
}

// Makes W from D . K K^T.
template <class T>
__device__ void store_solver(Sums (&products)[kLowerSquares], uint32_t scalars, std::byte* solver) {
  Square inverses[kLowerSquares];  // Transposed.
#pragma unroll
  for (int i = 0; i < kBands; ++i) {
    const float* betas = in_shared<float>(scalars + Record::kBeta) + 16 * i;
    const auto store = [&](int j, const Sums& inverse) {
      store_square(solver, lower(i, j), (inverse * Columns(scalars + Record::kBeta + 64 * j)).rounded<T>());
      if (i + 1 < kBands) inverses[lower(i, j)] = transposed(inverse.rounded<Fp16>());
    };
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      products[lower(i, j)].for_each([&](float& x, int quarter, int) { x *= -betas[row_of(quarter)]; });
    }
    const Sums diagonal = inverse_of_square(products[lower(i, i)]);
    store(i, diagonal);
#pragma unroll
    for (int j = 0; j < i; ++j) {
      Sums earlier;  // Transposed.
#pragma unroll
      for (int m = j; m < i; ++m) earlier.add<Fp16>(inverses[lower(m, j)], products[lower(i, m)].rounded<Fp16>());
      Sums inverse;
      inverse.add<Fp16>(diagonal.rounded<Fp16>(), earlier.rounded<Fp16>());
      store(j, inverse);
    }
  }
}

constexpr int kRecordThreads = 64;
constexpr int record_shared_bytes(int group) { return 2 * HeadTile::kBytes + group * Record::kScalarBytes; }

// A block takes a chunk and a key head, and each warp one of its value heads at a time.
template <class T>
__global__ void __launch_bounds__(kRecordThreads, 6)
    delta_records_kernel(const __grid_constant__ DeltaPiece piece, const Room room) {
  const int index = blockIdx.y;
  const DeltaChunk chunk = piece.cut.chunks[index];
  const int group = piece.shape.group();
  const int first_head = blockIdx.x * group;
  const HeadTile queries{mma::shared_memory()};
  const HeadTile keys{queries.address + HeadTile::kBytes};
  const auto scalars = [&](int member) { return keys.address + HeadTile::kBytes + member * Record::kScalarBytes; };
  queries.start_load<kRecordThreads>(piece.mixed, chunk, blockIdx.x * kHead);
  keys.start_load<kRecordThreads>(piece.mixed, chunk, piece.shape.key_width() + blockIdx.x * kHead);
  mma::commit_copies();
  for (int member = warp(); member < group; member += kRecordThreads / 32) {
    make_scalars<T>(piece, chunk, first_head + member, room.record(index, first_head + member), scalars(member));
  }
  mma::finish_copies<0>();
  for (int member = warp(); member < group; member += kRecordThreads / 32) {
    std::byte* record = room.record(index, first_head + member);
    Sums scores[kLowerSquares];
    decayed_products<T>(scores, queries, keys, scalars(member));
#pragma unroll
    for (int i = 0; i < kLowerSquares; ++i) store_square(record + Record::kScores, i, scores[i].rounded<T>());
    Sums products[kLowerSquares];
    decayed_products<T>(products, keys, keys, scalars(member));
    store_solver<T>(products, scalars(member), record + Record::kSolver);
  }
}

}  // namespace spillway::delta
