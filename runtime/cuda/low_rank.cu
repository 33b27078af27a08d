// The wide operand goes straight to registers. A warp takes 64 columns, and of each half of them a lane takes 8 in one
// vector. So word j of the lanes' vectors is an 8 x 8 matrix as the tensor cores want it, whose column 2 * (lane % 4) +
// e is column 8 * (lane % 4) + 2 * j + e of the half. The thin operands are gathered to match.

#include <algorithm>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/tensor_cores.cuh"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/low_rank.h"

namespace spillway {
namespace {

constexpr int kWarpColumns = 64;
constexpr int kTurnTokens = 32;  // That a warp loads at once.
constexpr int kStripColumns = LowRankKernels::kStripColumns;
constexpr int kStripRanks = LowRankKernels::kStripRanks;
constexpr int kStripWarps = kStripColumns / kWarpColumns;
constexpr int kAddWarps = 8;
constexpr int kJoinThreads = 128;

// With the blocks that each takes along the grid's x.
struct Parts {
  LowRankPart at[LowRankKernels::kMostParts];
  int first_block[LowRankKernels::kMostParts + 1];

  template <class Blocks>
  Parts(std::span<const LowRankPart> parts, const Blocks& blocks_of) : first_block() {
    for (size_t i = 0; i < LowRankKernels::kMostParts; ++i) {
      if (i < parts.size()) at[i] = parts[i];
      first_block[i + 1] = first_block[i] + (i < parts.size() ? static_cast<int>(blocks_of(parts[i])) : 0);
    }
  }

  __host__ __device__ int blocks() const { return first_block[LowRankKernels::kMostParts]; }

  __device__ int of_block(int block) const {
    int index = 0;
    while (block >= first_block[index + 1]) ++index;
    return index;
  }
};

// Zeros outside the matrix.
template <class Word>
__device__ Word load(const Matrix& matrix, int64_t row, int column) {
  const bool inside = row < matrix.rows && column < matrix.cols;
  return inside ? *reinterpret_cast<const Word*>(matrix.row<uint16_t>(row) + column) : Word{};
}

__device__ uint32_t word_of(const uint4& vector, int j) {
  return j == 0 ? vector.x : (j == 1 ? vector.y : (j == 2 ? vector.z : vector.w));
}

__device__ uint32_t transposed(uint32_t matrix) {
  uint32_t turned;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(matrix));
  return turned;
}

// A warp's columns of kTurnTokens tokens: by groups of 8 tokens, and by halves.
struct Turn {
  uint4 at[kTurnTokens / 8][2];

  Turn() = default;
  __device__ Turn(const Matrix& wide, int64_t lane_token, int lane_column) {
#pragma unroll
    for (int group = 0; group < kTurnTokens / 8; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        at[group][half] = load<uint4>(wide, lane_token + 8 * group, lane_column + 32 * half);
    }
  }
};

// A lane takes 4 of each 16 ranks in one load, from both thin operands alike. A warp takes a single turn: with a loop
// over two, an H100 reached half the rate.
template <class T, int kSteps, bool kAccumulate>
__global__ void __launch_bounds__(32 * kAddWarps) term_kernel(const __grid_constant__ Parts parts) {
  const int index = parts.of_block(blockIdx.x);
  const LowRankPart& part = parts.at[index];
  const int row = threadIdx.x % 32 / 4;
  const int pair = threadIdx.x % 4;
  const int first = ((blockIdx.x - parts.first_block[index]) * kAddWarps + threadIdx.x / 32) * kWarpColumns;
  if (first >= part.wide.cols) return;
  uint2 up[2][4][kSteps];
#pragma unroll
  for (int i = 0; i < 8 * kSteps; ++i) {
    const int half = i % 2, j = i / 2 % 4, step = i / 8;
    up[half][j][step] = load<uint2>(part.up, first + 32 * half + row / 2 * 8 + 2 * j + row % 2, 16 * step + 4 * pair);
  }
  const int64_t token = int64_t{blockIdx.y} * kTurnTokens + row;
  const Turn turn = kAccumulate ? Turn(part.wide, token, first + 8 * pair) : Turn{};
  uint32_t down[kTurnTokens / 16][kSteps][4];
#pragma unroll
  for (int i = 0; i < kTurnTokens / 8 * kSteps; ++i) {
    const int group = i / kSteps, step = i % kSteps;
    const uint2 words = load<uint2>(part.down, token + 8 * group, 16 * step + 4 * pair);
    down[group / 2][step][group % 2] = words.x;
    down[group / 2][step][group % 2 + 2] = words.y;
  }
#pragma unroll
  for (int i = 0; i < kTurnTokens / 16 * 2; ++i) {
    const int tile = i / 2, half = i % 2;
    float sums[4][4] = {};
#pragma unroll
    for (int k = 0; k < 4 * kSteps; ++k)
      mma::multiply_add<T>(sums[k % 4], down[tile][k / 4], up[half][k % 4][k / 4].x, up[half][k % 4][k / 4].y);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto old = __builtin_bit_cast(Vector<T, 2>, word_of(turn.at[2 * tile + lower][half], j));
        words[j] = mma::pack<T>(fmaf(part.scale, sums[j][2 * lower], old[0]),
                                fmaf(part.scale, sums[j][2 * lower + 1], old[1]));
      }
      const int64_t at = token + 16 * tile + 8 * lower;
      const int column = first + 32 * half + 8 * pair;
      if (at < part.wide.rows && column < part.wide.cols)
        *reinterpret_cast<uint4*>(part.wide.row<T>(at) + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

// What the strips leave for join_kernel.
struct StripSums {
  float* of_down;  // strips x tokens x kStripRanks
  float* of_up;    // strips x runs x kStripRanks x kStripColumns
  int64_t tokens;
  int64_t run_tokens;  // A block takes one strip of one run.
  int runs;

  __device__ float* down(int strip, int64_t token) const { return of_down + (strip * tokens + token) * kStripRanks; }
  __device__ float* up(int strip, int run) const {
    return of_up + (int64_t{strip} * runs + run) * kStripRanks * kStripColumns;
  }
};

__host__ __device__ int slices_of(const LowRankPart& part) {
  return (static_cast<int>(part.up.cols) + kStripRanks - 1) / kStripRanks;
}

// Strips of the same columns are neighbours, so the second finds them in the cache.
template <class T>
__global__ void __launch_bounds__(32 * kStripWarps, 2)
    strip_kernel(const __grid_constant__ Parts parts, StripSums sums) {
  __shared__ __align__(16) float of_warp[2][kStripWarps][kTurnTokens][kStripRanks];
  const int index = parts.of_block(blockIdx.x);
  const LowRankPart& part = parts.at[index];
  const int strip = blockIdx.x - parts.first_block[index];
  const int warp = threadIdx.x / 32;
  const int row = threadIdx.x % 32 / 4;
  const int pair = threadIdx.x % 4;
  const int first_rank = strip % slices_of(part) * kStripRanks;
  const int column = strip / slices_of(part) * kStripColumns + warp * kWarpColumns + 8 * pair;
  const int64_t begin = blockIdx.y * sums.run_tokens;
  const int64_t end = min(begin + sums.run_tokens, sums.tokens);

  uint32_t up[2][8];  // By groups of 8 ranks, and by words of the halves.
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int at = column + i % 8 / 4 * 32 + i % 4 * 2;
    const int rank = first_rank + i / 8 * 8 + row;
    up[i / 8][i % 8] = load<uint16_t>(part.up, at, rank) | uint32_t{load<uint16_t>(part.up, at + 1, rank)} << 16;
  }
  float of_up[8][4] = {};
  int side = 0;
#pragma unroll 1
  for (int64_t token = begin; token < end; token += kTurnTokens, side ^= 1) {
    const Turn turn(part.wide, token + row, column);
    uint32_t down[kTurnTokens / 16][4];
#pragma unroll
    for (int i = 0; i < kTurnTokens / 4; ++i)
      down[i / 4][i % 4] = load<uint32_t>(part.down, token + i / 2 * 8 + row, first_rank + i % 2 * 8 + 2 * pair);
#pragma unroll
    for (int tile = 0; tile < kTurnTokens / 16; ++tile) {
#pragma unroll
      for (uint32_t& matrix : down[tile]) matrix = transposed(matrix);
      float of_down[2][4] = {};
#pragma unroll
      for (int word = 0; word < 8; word += 2) {
        uint32_t wide[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) wide[i] = word_of(turn.at[2 * tile + i % 2][word / 4], word % 4 + i / 2);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          mma::multiply_add<T>(of_down[i], wide, up[i][word], up[i][word + 1]);
          mma::multiply_add<T>(of_up[word + i], down[tile], transposed(wide[2 * i]), transposed(wide[2 * i + 1]));
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<float2*>(&of_warp[side][warp][16 * tile + i % 2 * 8 + row][i / 2 * 8 + 2 * pair]) = {
            of_down[i / 2][i % 2 * 2], of_down[i / 2][i % 2 * 2 + 1]};
      }
    }
    __syncthreads();
    const int own = threadIdx.x / (kStripRanks / 2);
    const int rank = threadIdx.x % (kStripRanks / 2) * 2;
    float2 total{};
#pragma unroll
    for (int other = 0; other < kStripWarps; ++other) {
      const float2 term = *reinterpret_cast<const float2*>(&of_warp[side][other][own][rank]);
      total = {total.x + term.x, total.y + term.y};
    }
    if (token + own < end) *reinterpret_cast<float2*>(sums.down(blockIdx.x, token + own) + rank) = total;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int word = i % 4 * 2, lower = i / 4 * 2;
    float* to = sums.up(blockIdx.x, blockIdx.y) + (4 * lower + row) * kStripColumns + column % kStripColumns;
    *reinterpret_cast<float4*>(to + word / 4 * 32 + word % 4 * 2) = {
        of_up[word][lower], of_up[word][lower + 1], of_up[word + 1][lower], of_up[word + 1][lower + 1]};
  }
}

static_assert(32 * kStripWarps == kTurnTokens * kStripRanks / 2, "each thread sums two of a turn's values");

// The grid's y is a part and one of its two gradients. A thread takes 4 ranks of a token or of a column.
template <class T, class Gradient>
__global__ void __launch_bounds__(kJoinThreads) join_kernel(const __grid_constant__ Parts parts, StripSums sums) {
  const int index = blockIdx.y / 2;
  const LowRankPart& part = parts.at[index];
  const int quads = static_cast<int>(part.up.cols) / 4;
  const int thread = blockIdx.x * kJoinThreads + threadIdx.x;
  const int row = thread / quads;
  const int rank = thread % quads * 4;
  const int slices = slices_of(part);
  const int first_strip = parts.first_block[index] + rank / kStripRanks;
  float total[4] = {};
  if (blockIdx.y % 2 == 0) {
    if (part.down_gradient.data == nullptr || row >= sums.tokens) return;
#pragma unroll 8
    for (int strip = first_strip; strip < parts.first_block[index + 1]; strip += slices) {
      const auto term = Vector<float, 4>::load(sums.down(strip, row) + rank % kStripRanks);
      for (int i = 0; i < 4; ++i) total[i] += term[i];
    }
    Vector<T, 4> out;
    for (int i = 0; i < 4; ++i) out.set(i, part.scale * total[i]);
    return out.store(part.down_gradient.row<T>(row) + rank);
  }
  const GradientSink& sink = part.up_gradient;
  if (sink.values.data == nullptr || row >= part.up.rows) return;
#pragma unroll 8
  for (int run = 0; run < sums.runs; ++run) {
    const float* terms = sums.up(first_strip + row / kStripColumns * slices, run) + row % kStripColumns;
    for (int i = 0; i < 4; ++i) total[i] += terms[(rank % kStripRanks + i) * kStripColumns];
  }
  Gradient* to = sink.values.row<Gradient>(row) + rank;
  auto out = sink.accumulate ? Vector<Gradient, 4>::load(to) : Vector<Gradient, 4>{};
  for (int i = 0; i < 4; ++i) {
    const float term = part.scale * total[i];
    out.at[i] = sink.accumulate ? narrow_randomly<Gradient>(out[i] + term, sink.key.bits(4 * thread + i))
                                : narrow<Gradient>(term);
  }
  out.store(to);
}

template <class Body>
void with_half_type(DType type, const Body& body) {
  type == DType::kBf16 ? body(Bf16{}) : body(Fp16{});
}

class CudaLowRankKernels final : public OnStream<LowRankKernels> {
 public:
  using OnStream::OnStream;

  void terms(std::span<const LowRankPart> given, bool accumulate) override {
    const Parts parts(
        given, [](const LowRankPart& part) { return ceil_div<int64_t>(part.wide.cols, kAddWarps * kWarpColumns); });
    const dim3 grid(parts.blocks(), ceil_div<int64_t>(given[0].wide.rows, kTurnTokens));
    const bool narrow = std::ranges::all_of(given, [](const LowRankPart& part) { return part.up.cols <= 16; });
    with_half_type(given[0].wide.type, [&]<class T>(T) {
      auto* kernel = narrow ? term_kernel<T, 1, true> : term_kernel<T, 2, true>;
      if (!accumulate) kernel = narrow ? term_kernel<T, 1, false> : term_kernel<T, 2, false>;
      kernel<<<grid, 32 * kAddWarps, 0, stream_>>>(parts);
    });
    check_launch("low-rank sum");
  }

  void gradients(std::span<const LowRankPart> given, std::span<std::byte> workspace) override {
    constexpr int64_t kLeastRun = 128;  // Or the sums would take more traffic than the operand.
    const Parts parts(given, [](const LowRankPart& part) { return strips(part.up.rows, part.up.cols); });
    const int64_t tokens = given[0].wide.rows;
    const int64_t run_tokens =
        std::max(kLeastRun, round_up(ceil_div<int64_t>(tokens, std::max(1, kBlocks / parts.blocks())), kTurnTokens));
    auto* floats = reinterpret_cast<float*>(workspace.data());
    const StripSums sums{floats, floats + parts.blocks() * tokens * kStripRanks, tokens, run_tokens,
                         static_cast<int>(ceil_div(tokens, run_tokens))};
    int64_t threads = 0;
    bool in_fp32 = false;
    for (const LowRankPart& part : given) {
      threads = std::max(threads, std::max(tokens, part.up.rows) * part.up.cols / 4);
      in_fp32 |= part.up_gradient && part.up_gradient.values.type == DType::kFp32;
    }
    const dim3 grid(ceil_div<int64_t>(threads, kJoinThreads), 2 * given.size());
    with_half_type(given[0].wide.type, [&]<class T>(T) {
      strip_kernel<T><<<dim3(parts.blocks(), sums.runs), 32 * kStripWarps, 0, stream_>>>(parts, sums);
      (in_fp32 ? join_kernel<T, float> : join_kernel<T, T>)<<<grid, kJoinThreads, 0, stream_>>>(parts, sums);
    });
    check_launch("low-rank gradients");
  }
};

}  // namespace

std::unique_ptr<LowRankKernels> LowRankKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaLowRankKernels>(context);
}

}  // namespace spillway
