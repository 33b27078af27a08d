#pragma once

#include "runtime/cuda/experts/hopper/block.cuh"
#include "runtime/cuda/hopper/panels.cuh"
#include "runtime/cuda/sigmoid.cuh"

namespace spillway::experts::hopper {

struct GatingJob {
  CUtensorMap stored;  // Backward: gate_up, in boxes of a tile's panel.
  Gating gating;
  Matrix gate_up, gated, parts;
};

// A working warp's slots of a tile.
struct WarpSlots {
  __device__ WarpSlots(const Job& job, const Tile& tile)
      : first(tile.first_slot + tile.first_row + 16 * warp()), count(tile.slots - tile.first_row - 16 * warp()) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      sources[row] = has(row) ? __ldg(job.slots.sources + first + Sums::row_in_warp(row)) : 0;
  }

  // Apart from the constructor, since it has to wait for that one's loads.
  __device__ void load_weights(const Job& job) {
#pragma unroll
    for (int row = 0; row < 2; ++row) weights[row] = __ldg(job.slots.weights + sources[row]);
  }

  __device__ bool has(int row) const { return Sums::row_in_warp(row) < count; }
  __device__ void store(uint32_t panel, const Matrix& to, int column) const {
    Pieces(panel).store(to, first, column, count);
  }

  int first, count;
  int sources[2];  // Of the lane's two rows.
  float weights[2] = {};
};

// A tile is two panels of the gate, and the same two of up.
__global__ void __launch_bounds__(kAllThreads, 1)
    widen_and_gate_kernel(const __grid_constant__ Job job, const __grid_constant__ GatingJob gate) {
  __shared__ Expert experts[kMostExperts];
  Block<false> block(job, experts);
  const int width = job.panels * kPanelWidth;
  const auto load = [&](const Tile& tile) {
    block.load_by_slots(tile, [&](int step, int half) {
      return int2{(2 * tile.expert + half) * width + 2 * tile.across * kPanelWidth, step};
    });
  };
  Sums sums;
  block.run(0, load, [&](const Tile& tile) {
    WarpSlots slots(job, tile);
    block.multiply<false, false>(sums, job.hidden / kDepth, [&] { slots.load_weights(job); });
    const uint32_t own = block.own_panel();
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const int column = (2 * tile.across + panel) * kPanelWidth;
      if (column >= width || slots.count <= 0) break;
      Square sides[2][kSquares];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
#pragma unroll
        for (int i = 0; i < kSquares; ++i) sides[side][i] = Square::of(sums, (2 * side + panel) * kSquares + i);
        if (gate.gate_up.data == nullptr) continue;
#pragma unroll
        for (int i = 0; i < kSquares; ++i) sides[side][i].store(own, i);
        slots.store(own, gate.gate_up, side * width + column);
      }
      if (gate.gated.data == nullptr) continue;
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        const auto value = [&](int i) {
          return simply_gated(gate.gating, sides[0][square][i], sides[1][square][i]).value *
                 slots.weights[Square::row_of(i)];
        };
        Square gated;
#pragma unroll
        for (int i = 0; i < 4; ++i) gated.words[i] = pack<Bf16>(value(2 * i), value(2 * i + 1));
        gated.store(own, square);
      }
      slots.store(own, gate.gated, column);
    }
  });
}

// After a tile's product each of its panels gets a stage, which brings the gate and up, and takes the three results.
__global__ void __launch_bounds__(kAllThreads, 1)
    gate_backward_kernel(const __grid_constant__ Job job, const __grid_constant__ GatingJob gate) {
  __shared__ Expert experts[kMostExperts];
  Block<false> block(job, experts);
  const auto load = [&](const Tile& tile) {
    const int first_panel = tile.across * kTilePanels;
    block.load_by_slots(tile, [&](int step, int half) {
      return int2{tile.expert * job.hidden + step * kDepth, first_panel + 2 * half};
    });
    for (int panel = first_panel; panel < min(first_panel + kTilePanels, job.panels); ++panel) {
      const Slot stage = block.stages.next_empty();
      if (threadIdx.x % kGroupThreads == 0) {
        stage.is_full_after(2 * kThirdBytes);
        for (int side = 0; side < 2; ++side)
          stage.load(gate.stored, tile.first_slot + tile.first_row, side * job.panels + panel,
                     (1 + side) * kThirdBytes);
      }
      __syncwarp();
      stage.is_full_after_own_copies();
    }
  };
  Sums sums;
  block.run(0, load, [&](const Tile& tile) {
    WarpSlots slots(job, tile);
    block.multiply<false, true>(sums, job.hidden / kDepth, [&] { slots.load_weights(job); });
    float along[2] = {};
#pragma unroll
    for (int panel = 0; panel < kTilePanels; ++panel) {
      const int column = (tile.across * kTilePanels + panel) * kPanelWidth;
      if (column >= job.panels * kPanelWidth) break;
      const Slot stage = block.stages.next_full();
      const uint32_t gated_at = stage.data + warp() * kWarpPanelBytes;
      const uint32_t gates_at = gated_at + kThirdBytes;
      const uint32_t ups_at = gates_at + kThirdBytes;
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        const Square gates = Square::load(gates_at, square);
        const Square ups = Square::load(ups_at, square);
        Square of_gates, of_ups, gated;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int row = Square::row_of(2 * word);
          Gated terms[2];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float sum = Square::sum_at(sums, panel * kSquares + square, 2 * word + i);
            const Gated own = simply_gated(gate.gating, gates[2 * word + i], ups[2 * word + i]);
            const float gradient = sum * slots.weights[row];
            along[row] += sum * own.value;
            terms[i] = {own.value * slots.weights[row], gradient * own.by_gate, gradient * own.by_up};
          }
          of_gates.words[word] = pack<Bf16>(terms[0].by_gate, terms[1].by_gate);
          of_ups.words[word] = pack<Bf16>(terms[0].by_up, terms[1].by_up);
          gated.words[word] = pack<Bf16>(terms[0].value, terms[1].value);
        }
        of_gates.store(gates_at, square);
        of_ups.store(ups_at, square);
        gated.store(gated_at, square);
      }
      const Pieces of_gates(gates_at), of_ups(ups_at), gated(gated_at);
      fence_engines();
      block.release(stage);
      of_gates.store(gate.gate_up, slots.first, column, slots.count);
      of_ups.store(gate.gate_up, slots.first, job.panels * kPanelWidth + column, slots.count);
      if (gate.gated.data != nullptr) gated.store(gate.gated, slots.first, column, slots.count);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      along[row] += exchange_lanes(along[row], 1);
      along[row] += exchange_lanes(along[row], 2);
      if (lane() % 4 == 0 && slots.has(row)) gate.parts.row<float>(tile.across)[slots.sources[row]] = along[row];
    }
  });
}

// The rounded term plus what is there, with the random bits that SumKernels::accumulate would take.
__device__ inline void add_randomly(Pieces& term, const GradientSink& sink, int first_row, int column) {
  using Eight = Vector<Bf16, kWide>;
  uint4 before[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) before[i] = *Pieces::place(sink.values, first_row, column, i);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto counter =
        static_cast<uint32_t>((first_row + Pieces::row(i)) * sink.values.cols + column + lane() % 8 * 8);
    auto sum = __builtin_bit_cast(Eight, before[i]);
    const auto added = __builtin_bit_cast(Eight, term.at[i]);
#pragma unroll
    for (int j = 0; j < kWide; ++j) sum.at[j] = narrow_randomly<Bf16>(sum[j] + added[j], sink.key.bits(counter + j));
    term.at[i] = __builtin_bit_cast(uint4, sum);
  }
}

// A tile's rows are columns of the tokens.
template <bool kTransposed>
__global__ void __launch_bounds__(kAllThreads, 1)
    weight_gradient_kernel(const __grid_constant__ Job job, const __grid_constant__ GradientSink sink) {
  __shared__ Expert experts[kMostExperts];
  Block<true> block(job, experts);
  const int width = job.panels * kPanelWidth;
  const auto load = [&](const Tile& tile) { block.load_over_slots(tile); };
  Sums sums;
  block.run(job.hidden, load, [&](const Tile& tile) {
    block.multiply<true, true>(sums, block.steps_over_slots(tile), [] {});
    const int of_group = tile.first_row + warp() / 4 * 64;
    const int in_group = warp() % 4 * 16;
    const uint32_t own = block.own_panel();
#pragma unroll
    for (int panel = 0; panel < kTilePanels; ++panel) {
      const int across = (tile.across * kTilePanels + panel) * kPanelWidth;
      if (across >= width || of_group >= job.hidden) break;
      const int top = kTransposed ? tile.expert * width + across : tile.expert * job.hidden + of_group;
      const int left = kTransposed ? of_group : across;
      if (sink.values.type == DType::kFp32) {
#pragma unroll
        for (int i = 0; i < 8 * kSquares; ++i) {
          const int row = in_group + Sums::row_in_warp(Square::row_of(i));
          const int column = i / 4 * 8 + first_column() + i % 2;
          float* to = sink.values.row<float>(top + (kTransposed ? column : row)) + left + (kTransposed ? row : column);
          const float sum = Square::sum_at(sums, panel * kSquares + i / 8, i % 8);
          // No other thread adds to it, but this way the warp does not wait for the old value.
          sink.accumulate ? void(atomicAdd(to, sum)) : void(*to = sum);
        }
        continue;
      }
      if (kTransposed) block.meet_group();
#pragma unroll
      for (int i = 0; i < kSquares; ++i) {
        const Square square = Square::of(sums, panel * kSquares + i);
        kTransposed ? square.store_transposed(own - in_group * kPanelRowBytes, i) : square.store(own, i);
      }
      if (kTransposed) block.meet_group();
      Pieces term(own);
      if (sink.accumulate) add_randomly(term, sink, top + in_group, left);
      term.store(sink.values, top + in_group, left, 16);
    }
  });
}

}  // namespace spillway::experts::hopper
