#pragma once

// A block of the kernels that gather. Its loading group brings the tokens' rows by itself, as the left side, and the
// right side through the copy engine. Blocks form pairs where that does not round the experts' slots up further.

#include "runtime/cuda/hopper/wide_tiles.cuh"
#include "runtime/kernels/expert_mlp.h"
#include "runtime/kernels/routing.h"

namespace spillway::experts::hopper {

using namespace mma;
using namespace mma::wide;

struct Job {
  CUtensorMap right;  // In boxes of half a stage's.
  Matrix tokens;
  ExpertSlots slots;
  int experts;  // Of the run.
  int hidden;
  int panels;  // Across the result.
  int across;  // Tiles.
};

struct Expert {
  int expert;  // Within the run.
  int first_slot;
  int slots;
};

struct Tile : Expert {
  int first_row;
  int across;
};

template <bool kPaired>
class Block {
  static constexpr int kBlocks = kPaired ? 2 : 1;
  static constexpr int kBarriersAt = Stages::kBytes + kWorkingWarps * kWarpPanelBytes;

 public:
  static constexpr int kBytes = 1024 + kBarriersAt + Stages::kBarrierBytes;

  __device__ Block(const Job& job, Expert* experts) : Block(job, experts, first_stage()) {
    const int first = job.slots.first_expert;
    for (int own = first + threadIdx.x; own < first + job.experts; own += kAllThreads) {
      Expert expert{own - first, 0, __ldg(job.slots.counts + own)};
      int larger = 0;
#pragma unroll 8
      for (int other = 0; other < first + job.experts; ++other) {
        const int slots = __ldg(job.slots.counts + other);
        expert.first_slot += other < own ? slots : 0;
        larger += other >= first && slots + (other < own) > expert.slots;
      }
      experts[larger] = expert;
    }
    if (threadIdx.x == 0) prepare(stages, kGroupThreads + 1, kBlocks);
    meet();
  }

  // Calls load(tile) in the loading group and work(tile) in the others. An expert's result has a row for each of its
  // slots, or `fixed_rows`.
  template <class Load, class Work>
  __device__ void run(int fixed_rows, const Load& load, const Work& work) {
    if (group_ == 2) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
      for_each_tile(fixed_rows, load);
      asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
      for_each_tile(fixed_rows, work);
    }
    if (kPaired) meet();  // The other block may still write to this one's barriers.
  }

  // For a result with a row for each slot. place(step, half) says where that half of the right side starts.
  template <class Place>
  __device__ void load_by_slots(const Tile& tile, const Place& place) {
    const int top = warp() % 4 * 32;
    const int rows = tile.slots - tile.first_row - top;
    const uint32_t own = start_of_row(source_of(tile.first_slot + tile.first_row + top, rows));
    uint32_t starts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) starts[i] = __shfl_sync(~0U, own, 4 * i + lane() / 8) + lane() % 8;
    for (int step = 0; step < job_.hidden / kDepth; ++step) {
      const Slot stage = stages.next_empty();
      load_right(stage, [&](int half) { return place(step, half); });
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = 4 * i + lane() / 8;
        load_piece(stage.data + top * kPanelRowBytes + place_of<kPanelWidth>(row, lane() % 8), starts[i] + 8 * step,
                   row < rows);
      }
      stage.is_full_after_own_copies();
    }
  }

  // For a sum over the slots. Beyond an expert's last, the left side is zeros, which cancel the next expert's rows.
  __device__ void load_over_slots(const Tile& tile) {
    const int top = warp() % 4 * 16;
    const int piece = lane() % 16;
    const uint32_t column = tile.first_row / 8 + piece;
    int left = 8 * column < job_.hidden ? tile.slots - top : 0;
    const auto sources = [&](int first) {
      return source_of(tile.first_slot + first + top, min(16, tile.slots - first - top));
    };
    int next = sources(0);
    for (int step = 0; step < steps_over_slots(tile); ++step, left -= kDepth) {
      const uint32_t own = start_of_row(next);
      next = sources((step + 1) * kDepth);
      const Slot stage = stages.next_empty();
      load_right(stage, [&](int half) {
        return int2{tile.first_slot + step * kDepth, tile.across * kTilePanels + 2 * half};
      });
      const uint32_t panel = stage.data + piece / 8 * kSquareBytes + top * kPanelRowBytes;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = 2 * i + lane() / 16;
        load_piece(panel + place_of<kPanelWidth>(row, piece % 8), __shfl_sync(~0U, own, row) + column, row < left);
      }
      stage.is_full_after_own_copies();
    }
  }

  __device__ static int steps_over_slots(const Tile& tile) { return max(1, ceil_div(tile.slots, kDepth)); }

  // meanwhile() is called once, behind some step's product.
  template <bool kLeftDown, bool kRightDown, class Meanwhile>
  __device__ void multiply(Sums& sums, int steps, const Meanwhile& meanwhile) {
    Slot last{};
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Slot stage = stages.next_full();
      fence_engines();
      start_stage<kLeftDown, kRightDown>(sums, stage, group_, step > 0);
      finish_products<1>();
      if (step > 0) release(last);
      if (step == steps / 2) meanwhile();
      last = stage;
    }
    finish_products<0>(sums);
    release(last);
  }

  __device__ static void release(const Slot& stage) { kPaired ? stage.release_to_pair() : stage.release(); }

  __device__ void meet_group() const { asm volatile("bar.sync %0, 128;" ::"r"(1 + group_) : "memory"); }

  // Room for a panel of the warp's rows. Those of a group follow each other.
  __device__ uint32_t own_panel() const { return panels_ + warp() * kWarpPanelBytes; }

  Stages stages;

 private:
  __device__ Block(const Job& job, const Expert* experts, uint32_t memory)
      : stages(memory, memory + kBarriersAt),
        job_(job),
        experts_(experts),
        panels_(memory + Stages::kBytes),
        group_(own_group()) {}

  __device__ static void meet() {
    if (kPaired) {
      meet_pair();
    } else {
      __syncthreads();
    }
  }

  // Tiles that are under way together share their expert's matrix, and side by side their tokens. They are dealt out
  // back and forth, since a sum over slots takes as long as its expert is large.
  template <class Body>
  __device__ void for_each_tile(int fixed_rows, const Body& body) const {
    int turn = blockIdx.x / kBlocks;
    int gap = 2 * (gridDim.x / kBlocks - turn) - 1;
    for (int i = 0; i < job_.experts; ++i) {
      const auto of_all_lanes = [](int value) { return __shfl_sync(~0U, value, 0); };
      const int slots = of_all_lanes(experts_[i].slots);
      const int turns = ceil_div(fixed_rows > 0 ? fixed_rows : slots, kBlocks * kTileRows) * job_.across;
      for (; turn < turns; turn += gap, gap = 2 * (gridDim.x / kBlocks) - gap) {
        const int down = turn / job_.across * kBlocks + blockIdx.x % kBlocks;
        body(Tile{{of_all_lanes(experts_[i].expert), of_all_lanes(experts_[i].first_slot), slots},
                  down * kTileRows,
                  turn % job_.across});
      }
      turn -= turns;
    }
  }

  // Of the lane's slot, among `count` from `first` on.
  __device__ int source_of(int first, int count) const {
    return lane() < count ? __ldg(job_.slots.sources + first + lane()) : 0;
  }

  // In pieces of 16 bytes.
  __device__ uint32_t start_of_row(uint32_t source) const {
    return source / job_.slots.top_k * static_cast<uint32_t>(job_.tokens.stride / 8);
  }

  // The cache also fetches what the next step wants of the row.
  __device__ void load_piece(uint32_t to, uint32_t piece, bool real) const {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(job_.tokens.data + size_t{16} * piece), "r"(real ? 16 : 0)
                 : "memory");
  }

  template <class Place>
  __device__ void load_right(const Slot& stage, const Place& place) const {
    if (threadIdx.x % kGroupThreads == 0) {
      stage.is_full_after(2 * kThirdBytes);
      if (kPaired) {
        const int half = blockIdx.x % 2;
        stage.load_for_pair(job_.right, place(half).x, place(half).y, (1 + half) * kThirdBytes);
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          stage.load(job_.right, place(half).x, place(half).y, (1 + half) * kThirdBytes);
      }
    }
    __syncwarp();
  }

  const Job& job_;
  const Expert* experts_;  // The largest first.
  uint32_t panels_;
  int group_;
};

}  // namespace spillway::experts::hopper
