#pragma once

// The experts' products for any GPU. A block works out one tile of one expert's result, with a quarter for each warp.

#include "runtime/cuda/grouped_call.h"
#include "runtime/cuda/tiles.cuh"

namespace spillway::experts {

using namespace mma;
using Result = GroupedCall::Result;

constexpr int kSide = 128;
constexpr int kQuarterSide = kSide / 2;
constexpr int kDepth = 64;
constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kTileBytes = 2 * kSide * kDepth;
constexpr int kSharedBytes = kStages * 2 * kTileBytes;
static_assert(kSharedBytes <= kMostSharedBytes);

// Where an expert of the run starts. One more marks the end.
struct Start {
  int slot;
  int tile;  // Counting each expert's slots in tiles of kSide.
};

using Quarter = Fragment<kQuarterSide / 16, kQuarterSide>;

template <bool kIsLeft, bool kDepthRunsDown>
struct Side {
  static constexpr int kWidth = kDepthRunsDown ? kSide : kDepth;

  __device__ void start(uint32_t tile, int depth) const {
    start_tile<kSide * kDepth / kWidth, kWidth, kThreads>(
        tile, kDepthRunsDown ? matrix.from(depth, 0) : matrix.from(0, depth));
  }

  __device__ static auto half(uint32_t tile, int index) {
    return Operand<kWidth, kIsLeft, kDepthRunsDown>(tile + index * 2 * kQuarterSide * (kDepthRunsDown ? 1 : kDepth));
  }

  Corner matrix;
};

template <class T, class Left, class Right>
__device__ Quarter multiply(const Left& left, const Right& right, int depth) {
  const auto stage = [](int step) { return shared_memory() + step % kStages * 2 * kTileBytes; };
  const auto start = [&](int step) {
    if (step * kDepth < depth) {
      left.start(stage(step), step * kDepth);
      right.start(stage(step) + kTileBytes, step * kDepth);
    }
    commit_copies();
  };
  for (int step = 0; step < kStages - 1; ++step) start(step);
  Quarter sums;
  for (int step = 0; step * kDepth < depth; ++step) {
    finish_copies<kStages - 2>();
    start(step + kStages - 1);
    add_product<T, kDepth>(sums, left.half(stage(step), warp() / 2), right.half(stage(step) + kTileBytes, warp() % 2));
  }
  return sums;
}

template <class T>
__device__ void store_quarter(Quarter& sums, const Corner& tile) {
  finish_copies<0>();
  store<T>(sums, shared_memory() + warp() * 2 * kQuarterSide * kQuarterSide,
           tile.from(warp() / 2 * kQuarterSide, warp() % 2 * kQuarterSide));
}

struct Matrices {
  __device__ Matrices(const GroupedCall& call, const Start* starts, int expert)
      : slots(starts[expert + 1].slot - starts[expert].slot),
        inputs{call.inputs + starts[expert].slot * call.input_stride, call.input_stride, slots, call.cols},
        outputs{call.outputs + starts[expert].slot * call.output_stride, call.output_stride, slots, call.rows},
        weights{reinterpret_cast<uint16_t*>(call.weights) + int64_t{expert} * call.rows * call.cols, call.cols,
                call.rows, call.cols} {}

  int slots;
  Corner inputs, outputs, weights;
};

// The outputs, or the inputs' gradient. The grid has a block for every tile that any routing could make, row by row.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    slots_kernel(const __grid_constant__ GroupedCall call, const Start* starts) {
  const int across = ceil_div(kBackward ? call.cols : call.rows, kSide);
  const int tile = static_cast<int>(blockIdx.x) / across;
  const int column = static_cast<int>(blockIdx.x) % across * kSide;
  if (tile >= starts[call.experts].tile) return;
  int expert = 0;
  for (int first = 1; first < call.experts; first += kThreads) {
    const int mine = first + static_cast<int>(threadIdx.x);
    expert += __syncthreads_count(mine < call.experts && starts[mine].tile <= tile);
  }
  const Matrices of(call, starts, expert);
  const int slot = (tile - starts[expert].tile) * kSide;
  const Corner in = (kBackward ? of.outputs : of.inputs).from(slot, 0);
  const Corner weights = kBackward ? of.weights.from(0, column) : of.weights.from(column, 0);
  Quarter sums = multiply<T>(Side<true, false>{in}, Side<false, kBackward>{weights}, in.cols);
  store_quarter<T>(sums, (kBackward ? of.inputs : of.outputs).from(slot, column));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    weight_gradient_kernel(const __grid_constant__ GroupedCall call, const Start* starts) {
  const int column = static_cast<int>(blockIdx.x) * kSide;
  const int row = static_cast<int>(blockIdx.y) * kSide;
  const Matrices of(call, starts, static_cast<int>(blockIdx.z));
  Quarter sums =
      multiply<T>(Side<true, true>{of.outputs.from(0, row)}, Side<false, true>{of.inputs.from(0, column)}, of.slots);
  if (!call.fp32_weights) return store_quarter<T>(sums, of.weights.from(row, column));
  float* gradient = reinterpret_cast<float*>(call.weights) + int64_t{blockIdx.z} * call.rows * call.cols;
  sums.for_each([&](float value, int own, int j) {
    const int down = row + warp() / 2 * kQuarterSide + sums.row_in_warp(own);
    const int across = column + warp() % 2 * kQuarterSide + first_column() + j;
    if (j % 2 != 0 || down >= call.rows || across >= call.cols) return;
    auto& pair = *reinterpret_cast<float2*>(gradient + int64_t{down} * call.cols + across);
    const float2 before = call.accumulate ? pair : float2{};
    pair = {before.x + value, before.y + sums(own, j + 1)};
  });
}

}  // namespace spillway::experts
