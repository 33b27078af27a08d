#pragma once

// Products in tiles of 128 x 256, by blocks that stay. Two groups of warps each multiply half of the rows, and a third
// loads. Two blocks may form a pair, whose tiles lie one below the other and share their right side.

#include "runtime/cuda/hopper/group_products.cuh"
#include "runtime/cuda/hopper/ring.cuh"

namespace spillway::mma::wide {

constexpr int kTileRows = 128;
constexpr int kTilePanels = 4;
constexpr int kDepth = kPanelWidth;  // Of a stage.
constexpr int kWorkingWarps = 8;
constexpr int kAllThreads = 3 * kGroupThreads;
constexpr int kThirdBytes = kTileRows * kPanelRowBytes;  // A stage is the left side, and the two halves of the right.
constexpr int kSquareBytes = kDepth * kPanelRowBytes;
constexpr int kWarpPanelBytes = 16 * kPanelRowBytes;

using Sums = Fragment<1, kTilePanels * kPanelWidth>;
using Stages = Ring<4, 3 * kThirdBytes>;

__device__ inline uint32_t first_stage() { return (shared_memory() + 1023) / 1024 * 1024; }

// The shuffle tells the compiler that a warp's lanes agree.
__device__ inline int own_group() { return __shfl_sync(~0U, warp() / 4, 0); }

__device__ inline void meet_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// For one thread, before the block or the pair meets.
__device__ inline void prepare(const Stages& stages, int filling_threads, int blocks) {
  stages.prepare(filling_threads, blocks * kWorkingWarps);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_engines();
}

// Starts a group's product over kCount of a stage's depth.
template <bool kLeftDown, bool kRightDown, int kCount = kDepth>
__device__ void start_stage(Sums& sums, const Slot& stage, int group, bool adds, int first = 0) {
  const uint32_t start = stage.data & 0x3ffff;  // The higher bits name the block within its pair.
  const TileView<kDepth> left(start + group * kSquareBytes);
  const TileView<kDepth> right(start + kThirdBytes);
  begin_product();
#pragma unroll
  for (int i = 0; i < kCount; i += 16) {
    const int depth = first + i;
    start_wide_step<kLeftDown, kRightDown>(sums.at[0], kLeftDown ? left.at(depth, 0) : left.at(0, depth),
                                           kRightDown ? right.at(depth, 0) : right.at(0, depth), adds || i > 0);
  }
  commit_product();
}

// A block on each multiprocessor.
template <class... Arguments>
cudaError_t launch_blocks(void (*kernel)(Arguments...), bool paired, int multiprocessors, int shared_bytes,
                          cudaStream_t stream, const Arguments&... arguments) {
  const cudaError_t status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (status != cudaSuccess) return status;
  cudaLaunchAttribute pair{cudaLaunchAttributeClusterDimension};
  pair.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{
      dim3(multiprocessors / 2 * 2), dim3(kAllThreads), static_cast<size_t>(shared_bytes), stream, &pair, paired};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace spillway::mma::wide
