#pragma once

// The gradients that sum over a head's values, for all chunks at once. With E = D . dO U^T, and
// F = -below the diagonal(D . dV U^T):
//
//   dQ = from_start * dO S^T + E K
//   dK = to_end * U dS^T - from_start * dV S^T + E^T Q + (F + F^T) K
//
// A token's decay gets a term from everything that passes over it. None is added that would only cancel later, such as
// those of the diagonal: where a head forgets quickly, their rounding would be far larger than the gradient.

#include "runtime/cuda/delta/records.cuh"

namespace spillway::delta {

// Of a chunk and a value head. Each warp that has a part of a sum writes its own.
struct Terms {
  float reaching[4][kDeltaChunk];  // What reaches a token from before it.
  float leaving[4][kDeltaChunk];   // What leaves it for later chunks,
  float staying[2][kDeltaChunk];   // and for later tokens of this chunk.
  float written[kDeltaChunk];      // dV . U
  float passing[kDeltaChunk];      // What passes over the whole chunk, for each warp.
};
static_assert(sizeof(Terms) == ChunkedDeltaKernels::kTermBytes);

constexpr int kGradientThreads = 256;

// The values go through shared memory in slices, two of which are there or on their way.
struct GradientMemory {
  static constexpr int kSlice = 32;
  static constexpr int kSlices = kHead / kSlice;
  using Slice = Tile<kSlice>;
  static constexpr int kStateSlice = kStateBytes / kSlices;
  static constexpr int kStage = 3 * Slice::kBytes + 2 * kStateSlice;
  static constexpr int kTriangle = kLowerSquares * kSquareBytes;
  static constexpr int kBytes = 2 * kStage + 2 * HeadTile::kBytes + 2 * kTriangle + Record::kScalarBytes;
  static_assert(kBytes <= mma::kMostSharedBytes);

  __device__ Slice out_gradients(int step) const { return {base + step % 2 * kStage}; }
  __device__ Slice value_gradients(int step) const { return {out_gradients(step).address + Slice::kBytes}; }
  __device__ Slice written(int step) const { return {out_gradients(step).address + 2 * Slice::kBytes}; }
  __device__ uint32_t state(int step) const { return out_gradients(step).address + 3 * Slice::kBytes; }
  __device__ uint32_t state_gradient(int step) const { return state(step) + kStateSlice; }
  __device__ HeadTile queries() const { return {base + 2 * kStage}; }
  __device__ HeadTile keys() const { return {queries().address + HeadTile::kBytes}; }
  __device__ uint32_t e() const { return keys().address + HeadTile::kBytes; }  // Summed over the group, like F.
  __device__ uint32_t f() const { return e() + kTriangle; }
  __device__ uint32_t scalars() const { return f() + kTriangle; }

  uint32_t base;
};

// A warp has two bands of tokens and two squares of the keys' columns, and of those bands one column of squares in the
// triangles. The two warps of a scheduler have about as many of those as any other two.
struct GradientShare {
  __device__ int band(int i) const { return 2 * half + i; }
  __device__ int depth(int i) const { return 2 * part + i; }

  int half = warp() / 4;
  int part = warp() < 4 ? warp() : 7 - warp();
  Sums of_queries[2][2], of_keys[2][2];
};

// One warp's work on one value head.
template <class T>
class HeadGradients {
 public:
  __device__ HeadGradients(GradientShare& share, GradientMemory memory) : share_(share), memory_(memory) {}

  __device__ void add_slice(int step) {
#pragma unroll
    for (int across = 0; across < GradientMemory::kSlice / 16; ++across) {
      Square state[2];
      Square gradient[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        state[n] = read_square<kRightTransposed>(memory_.state(step), across * kDepths + share_.depth(n));
        gradient[n] = read_square<kRightTransposed>(memory_.state_gradient(step), across * kDepths + share_.depth(n));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {  // Two warps have read these squares, and each counts half of them.
        const auto mine = [&](Square square) {
          return unpack<T>(share_.half == 0 ? square.at[i % 2] : square.at[2 + i % 2]);
        };
        const float2 x = mine(state[i / 2]);
        const float2 y = mine(gradient[i / 2]);
        passing_ += x.x * y.x + x.y * y.y;
      }
      const Square sources = memory_.written(step).template read<kRight>(share_.part, across);
#pragma unroll
      for (int b = 0; b < 2; ++b) {
        const Square d_out = memory_.out_gradients(step).template read<kLeft>(share_.band(b), across);
        const Square d_value = memory_.value_gradients(step).template read<kLeft>(share_.band(b), across);
        const Square written = memory_.written(step).template read<kLeft>(share_.band(b), across);
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          out_by_state_[b][n].add<T>(d_out, state[n]);
          value_by_state_[b][n].add<T>(d_value, state[n]);
          written_by_gradient_[b][n].add<T>(written, gradient[n]);
        }
        if (share_.part > share_.band(b)) continue;
        e_[b].add<T>(d_out, sources);
        f_[b].add<T>(d_value, sources);
      }
    }
  }

  __device__ void finish(Terms& terms, bool first_of_group) {
    float reaching[2][2] = {};
    Sums staying;
#pragma unroll
    for (int b = 0; b < 2; ++b) finish_states(b, reaching[b], terms);
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      if (share_.part <= share_.band(b)) finish_triangles(b, reaching[b], staying, terms, first_of_group);
      store_rows(reaching[b], terms.reaching[share_.part], b);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = sum_lanes<4, 32>(staying(i / 2 * 2, i % 2) + staying(i / 2 * 2 + 1, i % 2));
      if (lane() < 4) terms.staying[share_.half][16 * share_.part + column_of(i / 2 * 2) + i % 2] = sum;
    }
    const float passing = sum_lanes<1, 32>(passing_);
    if (lane() == 0) terms.passing[warp()] = passing;
  }

 private:
  // Sums over the columns of a band's rows, of which a lane has two.
  __device__ void store_rows(const float (&sums)[2], float* to, int b) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = sum_lanes<1, 4>(sums[i]);
      if (lane() % 4 == 0) to[16 * share_.band(b) + row_of(i)] = sum;
    }
  }

  __device__ void finish_states(int b, float (&reaching)[2], Terms& terms) {
    const auto scalar = [&](int part, int i) {
      return in_shared<float>(memory_.scalars() + part)[16 * share_.band(b) + row_of(i)];
    };
    const float from_start[2] = {scalar(Record::kFromStart, 0), scalar(Record::kFromStart, 1)};
    const float to_end[2] = {scalar(Record::kToEnd, 0), scalar(Record::kToEnd, 1)};
    float leaving[2] = {};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const Sums q = widened<T>(memory_.queries().template read<kLeft>(share_.band(b), share_.depth(n)));
      widened<T>(memory_.keys().template read<kLeft>(share_.band(b), share_.depth(n)))
          .for_each([&](float k, int quarter, int i) {
            const float asking = from_start[quarter % 2] * out_by_state_[b][n](quarter, i);
            const float recalling = from_start[quarter % 2] * value_by_state_[b][n](quarter, i);
            const float writing = to_end[quarter % 2] * written_by_gradient_[b][n](quarter, i);
            share_.of_queries[b][n](quarter, i) += asking;
            share_.of_keys[b][n](quarter, i) += writing - recalling;
            reaching[quarter % 2] += q(quarter, i) * asking - k * recalling;
            leaving[quarter % 2] += k * writing;
          });
    }
    store_rows(leaving, terms.leaving[share_.part], b);
  }

  __device__ void finish_triangles(int b, float (&reaching)[2], Sums& staying, Terms& terms, bool first_of_group) {
    const int down = share_.band(b);
    Sums query_by_key;
    Sums key_by_key;
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      const Square sources = memory_.keys().template read<kRight>(share_.part, depth);
      query_by_key.add<T>(memory_.queries().template read<kLeft>(down, depth), sources);
      key_by_key.add<T>(memory_.keys().template read<kLeft>(down, depth), sources);
    }
    decays(memory_.scalars(), down, share_.part).for_each([&](float decay, int quarter, int i) {
      float& e = e_[b](quarter, i);
      float& f = f_[b](quarter, i);
      const bool diagonal = down == share_.part && row_of(quarter) == column_of(quarter) + i;
      if (diagonal) terms.written[16 * down + row_of(quarter)] = f;
      e *= decay;
      f = diagonal ? 0 : -f * decay;
      const float term = diagonal ? 0 : e * query_by_key(quarter, i) + f * key_by_key(quarter, i);
      reaching[quarter % 2] += term;
      staying(quarter, i) += term;
    });
    const auto add_to = [&](uint32_t triangle, Sums& term) {
      const int index = lower(down, share_.part);
      if (!first_of_group) {
        const Sums earlier = widened<T>(read_square<kLeft>(triangle, index));
        term.for_each([&](float& x, int quarter, int i) { x += earlier(quarter, i); });
        __syncwarp();
      }
      store_square(in_shared<uint32_t>(triangle), index, term.rounded<T>());
    };
    add_to(memory_.e(), e_[b]);
    add_to(memory_.f(), f_[b]);
  }

  GradientShare& share_;
  GradientMemory memory_;
  Sums out_by_state_[2][2], value_by_state_[2][2], written_by_gradient_[2][2];
  Sums e_[2], f_[2];
  float passing_ = 0;
};

template <class T>
__device__ void add_triangles(GradientShare& share, GradientMemory memory) {
#pragma unroll
  for (int other = 0; other < kBands; ++other) {
    Square queries[2];
    Square keys[2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      queries[n] = memory.queries().read<kRightTransposed>(other, share.depth(n));
      keys[n] = memory.keys().read<kRightTransposed>(other, share.depth(n));
    }
    const auto add = [](Sums(&sums)[2], const Square& left, const Square(&right)[2]) {
      sums[0].add<T>(left, right[0]);
      sums[1].add<T>(left, right[1]);
    };
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      const int band = share.band(b);
      if (other <= band) {
        add(share.of_queries[b], read_square<kLeft>(memory.e(), lower(band, other)), keys);
        add(share.of_keys[b], read_square<kLeft>(memory.f(), lower(band, other)), keys);
      }
      if (other >= band) {
        add(share.of_keys[b], read_square<kLeftTransposed>(memory.e(), lower(other, band)), queries);
        add(share.of_keys[b], read_square<kLeftTransposed>(memory.f(), lower(other, band)), keys);
      }
    }
  }
}

// A block takes a chunk and a key head, and writes dQ and dK over Q and K.
template <class T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    delta_gradients_kernel(const __grid_constant__ DeltaPiece piece, const Room room) {
  using Memory = GradientMemory;
  constexpr int kThreads = kGradientThreads;
  const int index = blockIdx.y;
  const DeltaChunk chunk = piece.cut.chunks[index];
  const int group = piece.shape.group();
  const int first_head = blockIdx.x * group;
  const int64_t query_column = blockIdx.x * kHead;
  const int64_t key_column = piece.shape.key_width() + query_column;
  const Memory memory{mma::shared_memory()};

  const auto start_slice = [&](int step) {
    if (step < group * Memory::kSlices) {
      const int column = first_head * kHead + step * Memory::kSlice;
      memory.out_gradients(step).start_load<kThreads>(piece.out, chunk, column);
      memory.value_gradients(step).start_load<kThreads>(piece.mixed, chunk, 2 * piece.shape.key_width() + column);
      memory.written(step).start_load<kThreads>(room.written, chunk, column);
      const int64_t at = room.index(chunk.slot(), first_head) * kStateBytes + step * Memory::kStateSlice;
      start_bytes<Memory::kStateSlice, kThreads>(memory.state(step), room.states + at, chunk.before > 0);
      start_bytes<Memory::kStateSlice, kThreads>(memory.state_gradient(step), room.state_gradients + at,
                                                 chunk.after > 0);
    }
    if (step == 2) {
      memory.queries().start_load<kThreads>(piece.mixed, chunk, query_column);
      memory.keys().start_load<kThreads>(piece.mixed, chunk, key_column);
    }
    // By now every warp has finished the head before.
    if (step % Memory::kSlices == 2) {
      start_bytes<Record::kScalarBytes, kThreads>(
          memory.scalars(), room.record(index, first_head + step / Memory::kSlices) + Record::kScalars);
    }
    mma::commit_copies();
  };

  start_slice(0);
  start_slice(1);
  GradientShare share;
  for (int member = 0; member < group; ++member) {
    HeadGradients<T> head(share, memory);
#pragma unroll 1
    for (int step = member * Memory::kSlices; step < (member + 1) * Memory::kSlices; ++step) {
      mma::finish_copies<1>();
      head.add_slice(step);
      __syncthreads();
      start_slice(step + 2);
    }
    head.finish(reinterpret_cast<Terms*>(room.terms)[room.index(index, first_head + member)], member == 0);
  }
  __syncthreads();
  add_triangles<T>(share, memory);

  const HeadTile of_queries{memory.base};
  const HeadTile of_keys{memory.base + HeadTile::kBytes};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    of_queries.write(share.band(i / 2), share.depth(i % 2), share.of_queries[i / 2][i % 2].rounded<T>());
    of_keys.write(share.band(i / 2), share.depth(i % 2), share.of_keys[i / 2][i % 2].rounded<T>());
  }
  __syncthreads();
  of_queries.store<kThreads>(piece.mixed, chunk, query_column);
  of_keys.store<kThreads>(piece.mixed, chunk, key_column);
}

}  // namespace spillway::delta
