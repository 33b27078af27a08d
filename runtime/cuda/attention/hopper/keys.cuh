#pragma once

#include "runtime/cuda/attention/hopper/block.cuh"

namespace spillway::attention::hopper {

template <class Shape, bool kOfKeys>
using KeyGradientBlock = Block<Shape, kOfKeys ? 2 : 1, 1>;

// The widest heads leave registers for only one of the two sums, and take a block for each.
template <class Shape>
constexpr int kKeyBlocksAHead = Shape::kWidth <= 128 ? 1 : 2;

template <class Shape>
constexpr int kKeyGradientBytes = std::max(KeyGradientBlock<Shape, true>::kBytes,
                                           KeyGradientBlock<Shape, false>::kBytes);

// Owns keys, and values if the keys' gradient is wanted. Queries and their outputs' gradients pass, and the one that is
// needed longer comes second.
template <class Shape, bool kOfKeys, bool kOfValues>
__device__ __forceinline__ void sum_key_gradients(const Problem& problem, const Maps& maps,
                                                  const Share<Shape, false>& share, int key_head) {
  static_assert(Shape::kPassing <= 64);
  KeyGradientBlock<Shape, kOfKeys> block(maps);

  // From the row's end, where all of its blocks then read the same tiles at about the same time.
  const auto for_each_tile = [&](const auto& body) {
    for (int query = (share.end - 1) / Shape::kPassing * Shape::kPassing; query >= share.begin;
         query -= Shape::kPassing) {
#pragma unroll 1
      for (int member = 0; member < problem.group; ++member) body(query, key_head * problem.group + member);
    }
  };

  const auto load = [&](Loader loader) {
    if (loader == kOwnedLoader) block.load_owned(share.row.start + share.first, key_head);
    if (loader == kPassingLoader) {
      for_each_tile([&](int query, int head) {
        block.load_passing(kOfValues ? 0 : 1, share.row.start + query, head);
        block.load_passing(kOfValues ? 1 : 0, share.row.start + query, head);
      });
    }
    if (loader != kSummaryLoader) return;
    for_each_tile([&](int query, int head) {
      const Slot slot = block.summaries.next_empty();
      for (int i = 0; i < Shape::kPassing; i += 32) {
        PassingSummaries<Shape>(problem, slot.data).start(share.row, head, query, i + lane());
      }
      slot.is_full_after_own_copies();
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
  };

  block.run(load, [&] {
    Sums<Shape> of_keys;
    Sums<Shape> of_values;
    const Slot own = block.owned.next_full();
    for_each_tile([&](int query, int) {
      const Slot of_summaries = block.summaries.next_full();
      if (!share.meets(share.first + block.first_of_group(), kGroupTokens, query)) {
        of_summaries.release();
        return block.skip(2);
      }
      const PassingSummaries<Shape> summaries(problem, of_summaries.data);
      Scores<Shape> slopes;
      Scores<Shape> scores;
      const Slot first = block.passing.next_full();
      block.start_scores(kOfValues ? scores : slopes, own, kOfValues ? 0 : 1, first);
      const Slot second = block.passing.next_full();
      if constexpr (kOfKeys) block.start_scores(kOfValues ? slopes : scores, own, kOfValues ? 1 : 0, second);
      finish_products<kOfKeys ? 1 : 0>(kOfValues ? scores : slopes);
      if constexpr (!kOfKeys || !kOfValues) first.release();
      if constexpr (!kOfValues) finish_products<0>(scores);
      share.mask(scores, query);
      summaries.to_probabilities(scores);
      if constexpr (kOfKeys && kOfValues) finish_products<0>(slopes);
      if constexpr (kOfKeys) summaries.through_softmax(slopes, scores);
      of_summaries.release();
      if constexpr (kOfKeys) block.start_mixing(of_keys, slopes, kOfValues ? first : second);
      if constexpr (kOfValues) block.start_mixing(of_values, scores, second);
      if constexpr (kOfKeys && kOfValues) {
        finish_products<0>(of_keys, of_values);
        first.release();
      } else {
        finish_products<0>(kOfKeys ? of_keys : of_values);
      }
      second.release();
    });
    const auto store = [&](Sums<Shape>& sums, const Heads& to) {
      block.store(sums, tokens_of(problem, to, share.row, key_head, share.warp_first));
    };
    if constexpr (kOfKeys) {
      of_keys.for_each([&](float& sum, int, int) { sum *= problem.scale; });
      store(of_keys, problem.d_k);
    }
    if constexpr (kOfValues) store(of_values, problem.d_v);
  });
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kAllThreads, 1)
    key_gradient_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) {
  const int key_heads = problem.heads / problem.group;
  const auto key_head = static_cast<int>(blockIdx.x % key_heads);
  const Share<Shape, false> share(problem, tile_of_block<Shape>(problem, kKeyBlocksAHead<Shape> * key_heads));
  if constexpr (kKeyBlocksAHead<Shape> == 1) {
    sum_key_gradients<Shape, true, true>(problem, maps, share, key_head);
  } else if (blockIdx.x / key_heads % 2 == 0) {
    sum_key_gradients<Shape, true, false>(problem, maps, share, key_head);
  } else {
    sum_key_gradients<Shape, false, true>(problem, maps, share, key_head);
  }
}

}  // namespace spillway::attention::hopper
