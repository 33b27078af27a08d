#pragma once

// The portable kernels' products, and where the owned tokens wait for them.

#include "runtime/cuda/attention/share.cuh"

namespace spillway::attention {

__device__ inline int head_of_block(const Problem& problem) {
  return static_cast<int>(blockIdx.y * problem.together + blockIdx.x % problem.together);
}

template <class Shape, int kTokens>
__device__ void start_tokens(uint32_t tile, const Corner& from) {
  start_tile<kTokens, Shape::kWidth, Shape::kThreads>(tile, from);
}

template <class Shape>
__device__ uint32_t slice_of(uint32_t tile) {
  return tile + Shape::slice() * 2 * Shape::kSliceWidth;
}

// sums += weights * the passing tokens
template <class Shape>
__device__ void mix(Sums<Shape>& sums, const Scores<Shape>& weights, uint32_t passing) {
  add_weighted<typename Shape::Element>(sums, weights, Operand<Shape::kWidth, false, true>(slice_of<Shape>(passing)));
}

// Whole heads lie in shared memory, and their results leave through the same place.
template <class Shape>
class OwnedWhole {
 public:
  static constexpr int kBytes = Shape::kOwned * Shape::kRowBytes;

  __device__ explicit OwnedWhole(uint32_t room) : room_(room) {}

  __device__ void start(const Corner& of_block) const { start_tokens<Shape, Shape::kOwned>(room_, of_block); }

  // The warp's own tokens * the passing ones^T
  __device__ Scores<Shape> times(uint32_t passing) const {
    Scores<Shape> scores;
    add_product<typename Shape::Element, Shape::kWidth>(scores, Operand<Shape::kWidth, true, false>(of_warp()),
                                                        Operand<Shape::kWidth, false, false>(passing));
    return scores;
  }

  __device__ void offer(const Scores<Shape>& /*terms*/) const {}
  __device__ void join(Scores<Shape>& /*scores*/) const {}

  __device__ void replace(Sums<Shape>& sums, const Corner& of_block) const {
    store<typename Shape::Element>(sums, of_warp(), of_block.from(Shape::first_of_warp(), 0));
  }

 private:
  __device__ uint32_t of_warp() const { return room_ + Shape::first_of_warp() * Shape::kRowBytes; }

  uint32_t room_;
};

// A slice of the heads lies in the warp's registers. It gives only a term of the scores, which the warps of the same
// tokens hand each other through shared memory.
template <class Shape>
class OwnedSlice {
  static constexpr int kSquares = Shape::kSliceWidth / 16;
  static constexpr int kQuads = Shape::kBands * Shape::kPassing / 8;  // Of a lane's scores.

 public:
  static constexpr int kBytes = Shape::kThreads * kQuads * 16;

  __device__ explicit OwnedSlice(uint32_t room) : room_(room) {}

  __device__ void start(const Corner& of_block) {
    const Corner from = of_warp(of_block).from(lane() / 4, first_column());
#pragma unroll
    for (int i = 0; i < kSquares * Shape::kBands * 4; ++i) {
      const int band = i / 4 % Shape::kBands;
      const int square = i / 4 / Shape::kBands;
      const Corner pair = from.from(16 * band + i % 2 * 8, 16 * square + i / 2 % 2 * 8);
      squares_[square][band][i % 4] =
          pair.rows > 0 && pair.cols > 0 ? *reinterpret_cast<const uint32_t*>(pair.data) : 0;
    }
  }

  __device__ Scores<Shape> times(uint32_t passing) const {
    Scores<Shape> scores;
    const Operand<Shape::kWidth, false, false> right(slice_of<Shape>(passing));
#pragma unroll
    for (int depth = 0; depth < kSquares; ++depth) {
      add_squares<typename Shape::Element>(scores, squares_[depth], right, depth);
    }
    offer(scores);
    return scores;
  }

  // The block must pass a barrier between one join and the next offer.
  __device__ void offer(const Scores<Shape>& terms) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float(&quad)[4] = terms.at[i % Shape::kBands][i / Shape::kBands];
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(place(0, i)), "f"(quad[0]), "f"(quad[1]),
                   "f"(quad[2]), "f"(quad[3])
                   : "memory");
    }
  }

  __device__ void join(Scores<Shape>& scores) const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp() / Shape::kSlices), "n"(32 * Shape::kSlices) : "memory");
#pragma unroll
    for (int other = 1; other < Shape::kSlices; ++other) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const uint4 term = load_shared(place(other, i));
        float(&quad)[4] = scores.at[i % Shape::kBands][i / Shape::kBands];
        quad[0] += __uint_as_float(term.x);
        quad[1] += __uint_as_float(term.y);
        quad[2] += __uint_as_float(term.z);
        quad[3] += __uint_as_float(term.w);
      }
    }
  }

  __device__ void replace(Sums<Shape>& sums, const Corner& of_block) const {
    store_directly<typename Shape::Element>(sums, of_warp(of_block));
  }

 private:
  __device__ static Corner of_warp(const Corner& of_block) {
    return of_block.from(Shape::first_of_warp(), Shape::slice() * Shape::kSliceWidth);
  }

  __device__ uint32_t place(int other, int quad) const {
    return room_ + (quad * Shape::kThreads + (threadIdx.x ^ 32 * other)) * 16;
  }

  uint32_t room_;
  uint32_t squares_[kSquares][Shape::kBands][4];
};

template <class Shape>
using OwnedTokens = std::conditional_t<Shape::kSlices == 1, OwnedWhole<Shape>, OwnedSlice<Shape>>;

}  // namespace spillway::attention
