#pragma once

// The part of the rule that goes from chunk to chunk. The state's columns never meet, so a warp keeps 16 of them in its
// registers for a whole row. It works on transposes, since then each result is the left side of the next product and
// stays in registers too. Backward, with dS the gradient of the state after the chunk:
//
//   dV = W^T (to_end * K dS + P^T dO)
//   dS before = from_start[last] * dS + Q^T (from_start * dO) - K^T (from_start * dV)

#include "runtime/cuda/delta/records.cuh"

namespace spillway::delta {

enum class Scan : uint8_t {
  kOutputs,    // Makes O.
  kStates,     // Makes U and the states again, for the backward pass.
  kGradients,  // Runs backward, and makes dV and the states' gradients.
};

constexpr int kScanThreads = 32 * kDepths;

// A chunk has two halves. What only one of them reads is loaded during the other, and the rest has two places.
struct ScanMemory {
  static constexpr int kBytes = 5 * HeadTile::kBytes + Record::kScalars + 2 * Record::kScalarBytes;
  static_assert(kBytes <= mma::kMostSharedBytes);

  __device__ HeadTile keys(int turn) const { return {base + turn % 2 * HeadTile::kBytes}; }
  __device__ HeadTile queries() const { return {base + 2 * HeadTile::kBytes}; }
  __device__ HeadTile inputs() const { return {base + 3 * HeadTile::kBytes}; }  // V or dO
  __device__ HeadTile results() const { return {base + 4 * HeadTile::kBytes}; }
  __device__ uint32_t record() const { return base + 5 * HeadTile::kBytes; }
  __device__ uint32_t scalars(int turn) const { return record() + Record::kScalars + turn % 2 * Record::kScalarBytes; }

  uint32_t base;
};

// One warp's work on one chunk.
template <class T, Scan kScan>
class ScanStep {
 public:
  __device__ ScanStep(Sums (&state)[kDepths], ScanMemory memory, int turn)
      : state_(state), memory_(memory), keys_(memory.keys(turn)), scalars_(memory.scalars(turn)) {}

  // Reads the state, and stores it in `kept` unless that is null.
  __device__ void first_half(std::byte* kept) {
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      const Square state = state_[depth].template rounded<T>();
      if (kept != nullptr) store_square(kept, warp() * kDepths + depth, state);
#pragma unroll
      for (int j = 0; j < kBands; ++j) {
        by_keys_[j].add<T>(state, keys_.read<kRight>(j, depth));
        if (kScan == Scan::kOutputs) by_queries_[j].add<T>(state, memory_.queries().template read<kRight>(j, depth));
      }
    }
    const float decay = in_shared<float>(scalars_ + Record::kFromStart)[kDeltaChunk - 1];
#pragma unroll
    for (Sums& square : state_) square.for_each([&](float& x, int, int) { x *= decay; });
#pragma unroll
    for (int j = 0; j < kBands; ++j) {
      inputs_[j] = memory_.inputs().template read<kLeftTransposed>(j, warp());
      Sums input = widened<T>(inputs_[j]);
      const Columns from_start = scalars(Record::kFromStart, j);
      if constexpr (kScan == Scan::kGradients) {
        add_to_state(input * from_start, memory_.queries(), j);
        by_keys_[j] = by_keys_[j] * scalars(Record::kToEnd, j);
      } else {
        input.for_each([&](float& x, int quarter, int i) { x -= from_start(quarter, i) * by_keys_[j](quarter, i); });
        inputs_[j] = input.rounded<T>();
        by_queries_[j] = by_queries_[j] * from_start;
      }
    }
  }

  __device__ void second_half() {
    Sums solved[kBands];  // U or dV
    if constexpr (kScan == Scan::kGradients) {
      add_triangle(by_keys_, inputs_, Record::kScores);
      round(by_keys_);
    }
    add_triangle(solved, inputs_, Record::kSolver);
    round(solved);
    if constexpr (kScan == Scan::kOutputs) {
      add_triangle(by_queries_, inputs_, Record::kScores);
      round(by_queries_);
    }
#pragma unroll
    for (int j = 0; j < kBands; ++j) {
      memory_.results().write(j, warp(), transposed(inputs_[j]));
      if (kScan == Scan::kGradients) solved[j].for_each([](float& x, int, int) { x = -x; });
      add_to_state(solved[j] * scalars(kScan == Scan::kGradients ? Record::kFromStart : Record::kToEnd, j), keys_, j);
    }
  }

 private:
  __device__ Columns scalars(int part, int band) const { return Columns(scalars_ + part + 64 * band); }

  __device__ void round(const Sums (&sums)[kBands]) {
#pragma unroll
    for (int j = 0; j < kBands; ++j) inputs_[j] = sums[j].rounded<T>();
  }

  __device__ void add_to_state(const Sums& weights, HeadTile tile, int band) {
    const Square left = weights.rounded<T>();
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      state_[depth].template add<T>(left, tile.read<kRightTransposed>(band, depth));
    }
  }

  // Applies W or P, and backward its transpose.
  __device__ void add_triangle(Sums (&sums)[kBands], const Square (&left)[kBands], int part) const {
#pragma unroll
    for (int from = 0; from < kBands; ++from) {
#pragma unroll
      for (int to = 0; to < kBands; ++to) {
        if (kScan == Scan::kGradients && to <= from) {
          sums[to].add<T>(left[from], read_square<kRightTransposed>(memory_.record() + part, lower(from, to)));
        } else if (kScan != Scan::kGradients && to >= from) {
          sums[to].add<T>(left[from], read_square<kRight>(memory_.record() + part, lower(to, from)));
        }
      }
    }
  }

  Sums (&state_)[kDepths];
  ScanMemory memory_;
  HeadTile keys_;
  uint32_t scalars_;
  Sums by_keys_[kBands], by_queries_[kBands];
  Square inputs_[kBands];  // Of the next product.
};

// A block takes a row and a value head.
template <class T, Scan kScan>
__global__ void __launch_bounds__(kScanThreads, 1)
    delta_scan_kernel(const __grid_constant__ DeltaPiece piece, const Room room) {
  constexpr bool kBackward = kScan == Scan::kGradients;
  const DeltaRow row = piece.cut.rows[blockIdx.y];
  const int head = blockIdx.x;
  const int64_t query_column = head / piece.shape.group() * kHead;
  const int64_t value_column = 2 * piece.shape.key_width() + head * kHead;
  const ScanMemory memory{mma::shared_memory()};
  const auto index_at = [&](int turn) { return row.first_chunk + (kBackward ? row.chunks - 1 - turn : turn); };
  const auto chunk_at = [&](int turn) { return piece.cut.chunks[index_at(turn)]; };
  const auto takes_state = [](DeltaChunk chunk) { return (kBackward ? chunk.after : chunk.before) > 0; };

  const auto start_keys = [&](int turn) {
    memory.keys(turn).start_load<kScanThreads>(piece.mixed, chunk_at(turn), piece.shape.key_width() + query_column);
    start_bytes<Record::kScalarBytes, kScanThreads>(memory.scalars(turn),
                                                    room.record(index_at(turn), head) + Record::kScalars);
  };
  const auto start_inputs = [&](int turn) {
    if (kScan != Scan::kStates) memory.queries().start_load<kScanThreads>(piece.mixed, chunk_at(turn), query_column);
    memory.inputs().start_load<kScanThreads>(kBackward ? piece.out : piece.mixed, chunk_at(turn),
                                             kBackward ? head * kHead : value_column);
  };
  const auto store_results = [&](int turn) {
    memory.results().store<kScanThreads>(kBackward ? piece.mixed : (kScan == Scan::kStates ? room.written : piece.out),
                                         chunk_at(turn), kBackward ? value_column : head * kHead);
  };
  Sums state[kDepths];
  // Calls body(element of the state, its place in `carried`).
  const auto for_each_carried = [&](float* carried, const auto& body) {
    float* mine = carried + head * kHead * kHead + threadIdx.x;
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      state[depth].for_each(
          [&](float& x, int quarter, int i) { body(x, mine[(8 * depth + 2 * quarter + i) * kScanThreads]); });
    }
  };

  start_keys(0);
  start_inputs(0);
  mma::commit_copies();
  if (takes_state(chunk_at(0))) {
    for_each_carried(kBackward ? piece.state_gradient : piece.state_before,
                     [](float& x, float& stored) { x = stored; });
  }
  for (int turn = 0; turn < row.chunks; ++turn) {
    const DeltaChunk chunk = chunk_at(turn);
    const bool more = turn + 1 < row.chunks;
    mma::finish_copies<0>();
    start_bytes<kScan == Scan::kStates ? Record::kScores : Record::kScalars, kScanThreads>(
        memory.record(), room.record(index_at(turn), head));
    mma::commit_copies();
    if (more) start_keys(turn + 1);
    mma::commit_copies();
    if (turn > 0) store_results(turn - 1);

    ScanStep<T, kScan> step(state, memory, turn);
    std::byte* kept = (kBackward ? room.state_gradients : room.states) + room.index(chunk.slot(), head) * kStateBytes;
    step.first_half(kScan != Scan::kOutputs && takes_state(chunk) ? kept : nullptr);
    mma::finish_copies<1>();
    if (more) start_inputs(turn + 1);
    mma::commit_copies();
    step.second_half();
  }
  __syncthreads();
  store_results(row.chunks - 1);
  if (const DeltaChunk last = chunk_at(row.chunks - 1);
      kScan != Scan::kStates && (kBackward ? last.before : last.after) > 0) {
    for_each_carried(kBackward ? piece.state_gradient : piece.state_after, [](float& x, float& stored) { stored = x; });
  }
}

}  // namespace spillway::delta
