#pragma once

// A dense product whose results get an ending on their way out. A tile's sums are rounded and held in registers, and
// are finished a piece at a time behind the next tile's steps, so the tensor cores wait for no ending.
//
// An Ending says whether it takes a gate and an up together (kSides), and has three steps for eight columns of a row:
// announce(row, column) well ahead, fetch(row, column), and finish(row, column, rounded sums, what was fetched).

#include "runtime/cuda/hopper/panels.cuh"

namespace spillway::fused {

using namespace mma;
using namespace mma::wide;

// Both sides are in boxes of a third of a stage.
struct Term {
  CUtensorMap left, right;
};

struct Job {
  Term thin, main;
  int thin_depth;  // 0 leaves that term out.
  int steps;       // Of the main term.
  int rows;
  int cols;  // With two sides, of one.
};

constexpr int kBarriersAt = Stages::kBytes + 2 * kWorkingWarps * kWarpPanelBytes;
constexpr int kSharedBytes = 1024 + kBarriersAt + Stages::kBarrierBytes;

// Calls body(the first row and column of the block's tile). Pairs go down a band, and the bands back and forth, so the
// tiles under way form about a square, whose operands the cache shares.
template <int kColumns, class Body>
__device__ void for_each_tile(const Job& job, const Body& body) {
  constexpr int kBand = 6;
  const int down = ceil_div(job.rows, 2 * kTileRows);
  const int across = ceil_div(job.cols, kColumns);
  for (int turn = blockIdx.x / 2; turn < down * across; turn += gridDim.x / 2) {
    const int band = turn / (kBand * across);
    const int within = turn % (kBand * across);
    const int height = min(kBand, down - band * kBand);
    const int column = band % 2 == 0 ? within / height : across - 1 - within / height;
    body((2 * (band * kBand + within % height) + static_cast<int>(blockIdx.x % 2)) * kTileRows, column * kColumns);
  }
}

// Each block of a pair brings half of the right side, for both.
template <bool kRightDown>
__device__ void load_term(Stages& stages, const Term& term, int depth, int row, int column) {
  for (int done = 0; done < depth; done += kDepth) {
    const Slot stage = stages.next_empty();
    const int half = (1 + blockIdx.x % 2) * kThirdBytes;
    stage.is_full_after(3 * kThirdBytes);
    stage.load(term.left, row, 0, 0, done);
    if (kRightDown) {
      stage.load_for_pair(term.right, done, column / kPanelWidth, half);
    } else {
      stage.load_for_pair(term.right, column, 0, half, done);
    }
  }
}

// A working warp's 16 rows of the last tile.
template <class Ending>
class Held {
 public:
  static constexpr int kPanels = kTilePanels / Ending::kSides;
  static constexpr int kPieces = 4 * kPanels;

  __device__ Held(const Job& job, const Ending& ending, uint32_t panels)
      : job_(job), ending_(ending), panels_(panels + 2 * warp() * kWarpPanelBytes), row_(job.rows) {}

  __device__ void expect(int first_row, int first_column) {
    row_ = first_row + 16 * warp();
    column_ = first_column;
    announce(0);
  }

  __device__ void take(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kTilePanels * kSquares; ++i) squares_[i] = Square::of(sums, i);
  }

  // Calls meanwhile(n) while the nth piece's operands are on their way, counting from 1.
  template <class Meanwhile>
  __device__ void finish(const Meanwhile& meanwhile) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      lay_out(panel);
      if (panel + 1 < kPanels) announce(panel + 1);
#pragma unroll 1
      for (int piece = 0; piece < 4; ++piece) {
        const int row = row_ + Pieces::row(piece);
        const int column = column_ + panel * kPanelWidth + lane() % 8 * 8;
        const bool inside = row < job_.rows && column < job_.cols;
        typename Ending::Fetched fetched;
        if (inside) fetched = ending_.fetch(row, column);
        meanwhile(4 * panel + piece + 1);
        uint4 sides[Ending::kSides];
#pragma unroll
        for (int side = 0; side < Ending::kSides; ++side)
          sides[side] = load_shared(panel_of(side) + place_of<kPanelWidth>(Pieces::row(piece), lane() % 8));
        if (inside) ending_.finish(row, column, sides, fetched);
      }
    }
  }

 private:
  __device__ uint32_t panel_of(int side) const { return panels_ + side * kWarpPanelBytes; }

  // Through shared memory, which gives a lane eight columns that follow each other.
  __device__ void lay_out(int panel) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Ending::kSides * kSquares; ++i) {
      const int side = i / kSquares;
      squares_[(side * kPanels + panel) * kSquares + i % kSquares].store(panel_of(side), i % kSquares);
    }
    __syncwarp();
  }

  __device__ void announce(int panel) const {
    const int row = row_ + lane() / 2;
    const int column = column_ + panel * kPanelWidth;
    if (row < job_.rows && column < job_.cols) ending_.announce(row, column + lane() % 2 * kPanelWidth / 2);
  }

  const Job& job_;
  const Ending& ending_;
  uint32_t panels_;
  int row_;
  int column_ = 0;
  Square squares_[kTilePanels * kSquares];
};

template <bool kRightDown, class Ending>
__device__ void work(const Job& job, const Ending& ending, Stages& stages, int group) {
  Held<Ending> held(job, ending, first_stage() + Stages::kBytes);
  Sums sums;
  for_each_tile<Held<Ending>::kPanels * kPanelWidth>(job, [&](int row, int column) {
    Slot last{};
    bool begun = false;
    // A stage is free once the one after it is the only product under way.
    const auto move_to = [&](const Slot& stage) {
      finish_products<1>();
      if (begun) last.release_to_pair();
      last = stage;
      begun = true;
    };
    pin(sums);
#pragma unroll 1
    for (int done = 0; done < job.thin_depth; done += kDepth) {
      const Slot stage = stages.next_full();
#pragma unroll 1
      for (int first = 0; first < min(kDepth, job.thin_depth - done); first += 16)
        start_stage<false, kRightDown, 16>(sums, stage, group, begun || first > 0, first);
      move_to(stage);
    }
    int step = 0;
    const auto multiply_until = [&](int end) {
#pragma unroll 1
      for (; step < end; ++step) {
        const Slot stage = stages.next_full();
        start_stage<false, kRightDown>(sums, stage, group, begun);
        move_to(stage);
      }
    };
    held.finish([&](int pieces) { multiply_until(pieces * job.steps / (Held<Ending>::kPieces + 1)); });
    held.expect(row, column);
    multiply_until(job.steps);
    finish_products<0>(sums);
    last.release_to_pair();
    held.take(sums);
  });
  held.finish([](int) {});
}

// With two sides, a tile is two panels of the gate and the same two of up.
template <bool kRightDown, class Ending>
__global__ void __launch_bounds__(kAllThreads, 1)
    product_kernel(const __grid_constant__ Job job, const __grid_constant__ Ending ending) {
  constexpr int kColumns = Held<Ending>::kPanels * kPanelWidth;
  Stages stages(first_stage(), first_stage() + kBarriersAt);
  if (threadIdx.x == 0) prepare(stages, 1, 2);
  meet_pair();
  if (const int group = own_group(); group < 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    work<kRightDown>(job, ending, stages, group);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x % kGroupThreads == 0) {
      const int half = blockIdx.x % 2 * (Ending::kSides == 2 ? job.cols : kColumns / 2);
      for_each_tile<kColumns>(job, [&](int row, int column) {
        load_term<kRightDown>(stages, job.thin, job.thin_depth, row, column + half);
        load_term<kRightDown>(stages, job.main, job.steps * kDepth, row, column + half);
      });
    }
    __syncwarp();
  }
  meet_pair();  // The other block may still write to this one's barriers.
}

}  // namespace spillway::fused
