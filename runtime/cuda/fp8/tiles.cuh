#pragma once

// Casts whatever a source makes to fp8, in one pass over square tiles. A thread has a square of 8 x 8 elements, which
// it transposes in its registers. Those pass through shared memory, so that both layouts leave in runs of 128 bytes.
//
// A source makes kParts matrices of one shape, which stand side by side in the result. It has
//   Inputs load(row, column)                    for eight columns, and
//   void make(inputs, row, column, values)      which may also store something.
// One that has a Job `remade` makes one matrix more, which is cast for that: to e4m3, and only as a transpose.

#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/fp8_cast.h"
#include "runtime/kernels/routing.h"

namespace spillway::fp8 {

constexpr int kSide = kRunGrain;
constexpr int kSquares = kSide / kWide;  // Along a side.
constexpr int kThreads = kSquares * kSquares;

// Eight of bf16, in pairs so that they stay two to a register.
struct alignas(16) Values {
  __device__ float operator[](int i) const {
    return float_from(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
  }

  __device__ void set_pair(int first, float low, float high) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[first / 2]) : "f"(high), "f"(low));
  }

  uint32_t pairs[kWide / 2];
};

// What the blocks of a cast tell each other, and its second pass.
struct Tally {
  uint32_t largest;  // These two are 0 between casts.
  uint32_t finished_blocks;
  int exponent;
  bool guessed_wrong;
};

struct Job {
  __device__ bool is_idle() const { return again && !tally->guessed_wrong; }
  __device__ int exponent() const { return again ? tally->exponent : *guess; }

  Fp8Cast to;
  int rows;
  int cols;  // Of one part.
  Tally* tally;
  int* guess;  // The exponent of the site's last cast.
  bool again;  // The second pass, which has work only after a wrong guess.
};

template <class Source>
constexpr bool kRemakes = requires(Source source) {
  source.remade;
};

// A thread's share of a job.
struct Scaling {
  __device__ explicit Scaling(int exponent = 0) : exponent(exponent), inverse(power_of_two(-exponent)) {}

  int exponent;
  float inverse;
  uint32_t largest = 0;  // Two magnitudes of 16 bits.
};

// Where each run starts. One more marks the end.
struct Runs {
  __device__ void find(const Job& job) {
    if (threadIdx.x < 32) {
      int2 before{};
      for (int first = 0; first < job.to.runs; first += 32) {
        const int run = first + static_cast<int>(threadIdx.x);
        const int count = run >= job.to.runs ? 0 : (job.to.counts != nullptr ? job.to.counts[run] : job.rows);
        int2 end{count, ceil_div(count, kSide)};
        for (unsigned distance = 1; distance < 32; distance *= 2) {
          const int2 other{__shfl_up_sync(~0U, end.x, distance), __shfl_up_sync(~0U, end.y, distance)};
          if (threadIdx.x >= distance) end = {end.x + other.x, end.y + other.y};
        }
        end = {end.x + before.x, end.y + before.y};
        if (run < job.to.runs) row[run + 1] = end.x, tile[run + 1] = end.y;
        before = {__shfl_sync(~0U, end.x, 31), __shfl_sync(~0U, end.y, 31)};
      }
      if (threadIdx.x == 0) row[0] = tile[0] = 0;
    }
    __syncthreads();
  }

  // The first row of the tiles that lie so far down, and the end of their run.
  __device__ int2 rows_of(int down, int runs) const {
    int run = 0;
    for (int end = runs; end - run > 1;) {
      const int middle = (run + end) / 2;
      (tile[middle] <= down ? run : end) = middle;
    }
    return {row[run] + (down - tile[run]) * kSide, row[run + 1]};
  }

  int row[kMostExperts + 1];
  int tile[kMostExperts + 1];
};

template <Fp8Format kFormat>
__device__ uint32_t two_codes(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  if constexpr (kFormat == Fp8Format::kE4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  }
  return codes;
#else
  return fp8_code(kFormat, low) | fp8_code(kFormat, high) << 8;
#endif
}

template <Fp8Format kFormat>
__device__ uint2 codes_of(const Values& values, Scaling& scaling) {
  uint32_t codes[kWide / 2];
#pragma unroll
  for (int i = 0; i < kWide / 2; ++i) {
    scaling.largest = __vmaxu2(scaling.largest, values.pairs[i] & 0x7fff7fffU);
    codes[i] = two_codes<kFormat>(values[2 * i] * scaling.inverse, values[2 * i + 1] * scaling.inverse);
  }
  return {__byte_perm(codes[0], codes[1], 0x5410), __byte_perm(codes[2], codes[3], 0x5410)};
}

// Four rows of four bytes become four columns.
__device__ inline void transpose(uint32_t a, uint32_t b, uint32_t c, uint32_t d, uint32_t* columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t upper = __byte_perm(a, b, half == 0 ? 0x5140 : 0x7362);
    const uint32_t lower = __byte_perm(c, d, half == 0 ? 0x5140 : 0x7362);
    columns[2 * half] = __byte_perm(upper, lower, 0x5410);
    columns[2 * half + 1] = __byte_perm(upper, lower, 0x7632);
  }
}

// A tile's codes by column. Squares swap places within a column, so that a row of them falls into different banks.
struct Columns {
  // The upper or the lower half of the thread's square.
  __device__ void put(const uint2 (&rows)[4], int half) {
    const int down = threadIdx.x / kSquares;
    const int across = threadIdx.x % kSquares;
    uint32_t words[kWide];
    transpose(rows[0].x, rows[1].x, rows[2].x, rows[3].x, words);
    transpose(rows[0].y, rows[1].y, rows[2].y, rows[3].y, words + 4);
#pragma unroll
    for (int i = 0; i < kWide; ++i)
      reinterpret_cast<uint32_t*>(&at[across * kWide + i][down ^ across])[half] = words[i];
  }

  __device__ void store(uint8_t* corner, int64_t stride, int columns) const {
    const int down = threadIdx.x % kSquares;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const int column = i * kSquares + threadIdx.x / kSquares;
      if (column < columns)
        reinterpret_cast<uint2*>(corner + column * stride)[down] = at[column][down ^ column / kWide];
    }
  }

  uint2 at[kSide][kSquares];
};

template <class Source>
constexpr int kSharedBytes = (Source::kParts + kRemakes<Source>)*sizeof(Columns);

// Source::kRowsAtOnce rows of a thread's square, of which `real` exist. All their loads are under way together.
template <Fp8Format kFormat, class Source>
__device__ void cast_rows(const Source& source, const Job& job, int2 corner, int real, int first_half, Scaling& scaling,
                          Scaling& of_remade, Columns* columns) {
  const Fp8Matrix& straight = job.to.straight;
  typename Source::Inputs inputs[Source::kRowsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < Source::kRowsAtOnce; ++i) {
    if (i < real) inputs[i] = source.load(corner.y + i, corner.x);
  }
  uint2 codes[Source::kParts + 1][4];
#pragma unroll
  for (int i = 0; i < Source::kRowsAtOnce; ++i) {
    Values values[Source::kParts + 1] = {};
    if (i < real) source.make(inputs[i], corner.y + i, corner.x, values);
#pragma unroll
    for (int part = 0; part < Source::kParts; ++part) {
      const uint2 row = codes[part][i % 4] = codes_of<kFormat>(values[part], scaling);
      if (straight.codes != nullptr && i < real)
        *reinterpret_cast<uint2*>(straight.codes + (corner.y + i) * straight.stride + part * job.cols + corner.x) = row;
      if (i % 4 == 3 && job.to.transposed.codes != nullptr) columns[part].put(codes[part], first_half + i / 4);
    }
    if constexpr (kRemakes<Source>) {
      codes[Source::kParts][i % 4] = codes_of<Fp8Format::kE4m3>(values[Source::kParts], of_remade);
      if (i % 4 == 3) columns[Source::kParts].put(codes[Source::kParts], first_half + i / 4);
    }
  }
}

// The last block to finish knows the scale. All others have read the guess by then.
template <Fp8Format kFormat>
__device__ void settle_scale(const Job& job, const Scaling& scaling) {
  const uint32_t pair = scaling.largest;
  const uint32_t mine = join_row(max(pair << 16, pair & 0xffff0000U), [](uint32_t a, uint32_t b) { return max(a, b); });
  if (threadIdx.x != 0) return;
  Tally& tally = *job.tally;
  atomicMax(&tally.largest, mine);
  __threadfence();
  if (atomicInc(&tally.finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
  __threadfence();
  const uint32_t largest = atomicExch(&tally.largest, 0);
  *job.guess = tally.exponent = fp8_exponent(kFormat, largest);
  tally.guessed_wrong = tally.exponent != scaling.exponent;
  if (job.to.straight.codes != nullptr) *job.to.straight.scale = fp8_scale(kFormat, largest);
  if (job.to.transposed.codes != nullptr) *job.to.transposed.scale = fp8_scale(kFormat, largest);
}

template <Fp8Format kFormat, class Source>
__global__ void __launch_bounds__(kThreads, Source::kBlocksAtOnce)
    cast_kernel(const __grid_constant__ Source source, const __grid_constant__ Job job) {
  if (job.is_idle()) return;
  __shared__ Runs runs;
  extern __shared__ Columns columns[];
  Scaling scaling(job.exponent());
  Scaling of_remade;
  if constexpr (kRemakes<Source>) of_remade = Scaling(source.remade.exponent());
  const Fp8Matrix& transposed = job.to.transposed;
  runs.find(job);
  const int tiles_down = runs.tile[job.to.runs];
  const int tiles_across = ceil_div(job.cols, kSide);
  for (int tile = blockIdx.x; tile < tiles_down * tiles_across; tile += gridDim.x) {
    // Tiles run down a band first, so those that are under way together are neighbours in both layouts.
    constexpr int kBand = 8;
    const int band_top = tile / (kBand * tiles_across) * kBand;
    const int in_band = tile - band_top * tiles_across;
    const int height = min(kBand, tiles_down - band_top);
    const int down = band_top + in_band % height;
    const int left = in_band / height * kSide;
    const int2 rows = runs.rows_of(down, job.to.runs);
    const int row = rows.x + threadIdx.x / kSquares * kWide;
    const int column = left + threadIdx.x % kSquares * kWide;
    const int real_rows = column < job.cols ? rows.y - row : 0;

#pragma unroll 1
    for (int first = 0; first < kWide; first += Source::kRowsAtOnce) {
      cast_rows<kFormat>(source, job, {column, row + first}, real_rows - first, first / 4, scaling, of_remade, columns);
    }
    if (transposed.codes == nullptr && !kRemakes<Source>) continue;
    const auto store = [&](int part, const Fp8Matrix& to, int first_row) {
      if (to.codes != nullptr)
        columns[part].store(to.codes + (first_row + left) * to.stride + down * kSide, to.stride, job.cols - left);
    };
    __syncthreads();
#pragma unroll
    for (int part = 0; part < Source::kParts; ++part) store(part, transposed, part * job.cols);
    if constexpr (kRemakes<Source>) store(Source::kParts, source.remade.to.transposed, 0);
    __syncthreads();
  }
  if (!job.again) settle_scale<kFormat>(job, scaling);
  if constexpr (kRemakes<Source>) settle_scale<Fp8Format::kE4m3>(source.remade, of_remade);
}

}  // namespace spillway::fp8
