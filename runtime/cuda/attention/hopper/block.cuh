#pragma once

// A block of Hopper's kernels: groups of four warps that each own 64 tokens, and a last group that only loads. There,
// one warp brings the owned tokens, one the passing ones, and one their summaries.

#include "runtime/cuda/attention/hopper/products.cuh"
#include "runtime/cuda/attention/softmax.cuh"
#include "runtime/cuda/hopper/ring.cuh"

namespace spillway::attention::hopper {

constexpr int kGroupTokens = 64;

// Where heads come in slices, two groups own the same tokens and each sums half of the columns. Both work out the whole
// scores, since shared memory has no room left to trade them.
template <class T, int kHeadWidth, int kWorkingGroups, int kPassingTokens>
struct GroupTiling : Tiling<T, kHeadWidth, 4 * kWorkingGroups, 1, kPassingTokens, 1, (kHeadWidth > 256 ? 2 : 1)> {
  static constexpr int kGroups = kWorkingGroups;
  static_assert(kGroups == 2 || kGroups == 3);
  static constexpr int kAllThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kPanels = kHeadWidth / kPanelWidth;

  __device__ static int slice() { return warp() / 4 % GroupTiling::kSlices; }
  __device__ static int first_of_warp() { return warp() * 16 % GroupTiling::kOwned; }
};

// Each is a matrix of heads, in boxes of a tile.
struct Maps {
  CUtensorMap owned[2];
  CUtensorMap passing[3];
};

enum Loader : uint8_t { kOwnedLoader, kPassingLoader, kSummaryLoader };

// It owns kMatrices tiles at a time, and has room for kTurns such sets. Passing tiles get the rest.
template <class Shape, int kMatrices, int kTurns>
class Block {
  static constexpr int kRoom = 224 * 1024;  // Of 227.
  static constexpr int kOwnedBytes = Shape::kOwned * Shape::kRowBytes;
  using T = typename Shape::Element;
  using OwnedRing = Ring<kTurns, kMatrices * kOwnedBytes>;
  static constexpr int kPassingSlots = std::min(8, (kRoom - OwnedRing::kBytes) / Shape::kPassingBytes);
  using PassingRing = Ring<kPassingSlots, Shape::kPassingBytes>;
  using SummaryRing = Ring<(kPassingSlots + 1) / 2 < 3 ? 2 : 3, 64 * sizeof(QuerySummary)>;
  static constexpr int kBarriersAt = OwnedRing::kBytes + PassingRing::kBytes + SummaryRing::kBytes;
  static_assert(kPassingSlots >= 3);

 public:
  static constexpr int kBytes =
      1024 + kBarriersAt + OwnedRing::kBarrierBytes + PassingRing::kBarrierBytes + SummaryRing::kBarrierBytes;

  __device__ explicit Block(const Maps& maps) : Block(maps, (shared_memory() + 1023) / 1024 * 1024) {
    if (threadIdx.x == 0) {
      owned.prepare(1, 4 * Shape::kGroups);
      passing.prepare(1, 4 * Shape::kGroups);
      summaries.prepare(32, 4 * Shape::kGroups);
      fence_engines();
    }
    __syncthreads();
  }

  // Calls load(which) in the loading warps, and work() in the others, which get most of the registers.
  template <class Load, class Work>
  __device__ void run(const Load& load, const Work& work) {
    if (group_ == Shape::kGroups) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Shape::kGroups == 2 ? 40 : 32));
      if (lane() == 0 || warp() % 4 == kSummaryLoader) load(static_cast<Loader>(warp() % 4));
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Shape::kGroups == 2 ? 232 : 160));
      work();
    }
  }

  __device__ void load_owned(int token, int head) {
    const Slot slot = owned.next_empty();
    slot.is_full_after(kMatrices * kOwnedBytes);
#pragma unroll
    for (int i = 0; i < kMatrices; ++i) slot.load(maps_.owned[i], token, head * Shape::kPanels, i * kOwnedBytes);
  }

  __device__ void load_passing(int map, int token, int head) {
    const Slot slot = passing.next_empty();
    slot.is_full_after(Shape::kPassingBytes);
    slot.load(maps_.passing[map], token, head * Shape::kPanels);
  }

  // Lets tiles pass that the group has no use for.
  __device__ void skip(int tiles) {
    for (int i = 0; i < tiles; ++i) passing.next_full().release();
  }

  __device__ int first_of_group() const { return group_ / Shape::kSlices * kGroupTokens; }

  // scores = the group's tokens of an owned matrix * a passing tile^T
  __device__ void start_scores(Scores<Shape>& scores, const Slot& own, int matrix, const Slot& tile) const {
    const TileView<Shape::kOwned> left(own.data + matrix * kOwnedBytes + first_of_group() * kPanelRowBytes);
    hopper::start_scores<T, Shape::kWidth>(scores, left, TileView<Shape::kPassing>(tile.data));
  }

  __device__ void start_mixing(Sums<Shape>& sums, const Scores<Shape>& weights, const Slot& tile) const {
    const uint32_t slice = tile.data + group_ % Shape::kSlices * (Shape::kPassingBytes / Shape::kSlices);
    hopper::start_mixing<T>(sums, weights, TileView<Shape::kPassing>(slice));
  }

  __device__ static void store(Sums<Shape>& sums, const Corner& of_warp) {
    store_directly<T>(sums, of_warp.from(0, Shape::slice() * Shape::kSliceWidth));
  }

  OwnedRing owned;
  PassingRing passing;
  SummaryRing summaries;

 private:
  // The shuffle tells the compiler that a warp's lanes agree.
  __device__ Block(const Maps& maps, uint32_t memory)
      : owned(memory, memory + kBarriersAt),
        passing(memory + OwnedRing::kBytes, memory + kBarriersAt + OwnedRing::kBarrierBytes),
        summaries(memory + OwnedRing::kBytes + PassingRing::kBytes,
                  memory + kBarriersAt + OwnedRing::kBarrierBytes + PassingRing::kBarrierBytes),
        maps_(maps),
        group_(__shfl_sync(~0U, warp() / 4, 0)) {}

  const Maps& maps_;
  int group_;
};

}  // namespace spillway::attention::hopper
