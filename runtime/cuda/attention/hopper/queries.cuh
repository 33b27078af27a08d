#pragma once

// The two kernels whose blocks own queries. A block takes a few heads in turn, so that the next one's tiles arrive
// while it finishes the last.

#include "runtime/cuda/attention/hopper/block.cuh"

namespace spillway::attention::hopper {

template <class Shape>
struct QueryShare : Share<Shape, true> {
  __device__ explicit QueryShare(const Problem& problem)
      : Share<Shape, true>(problem, tile_of_block<Shape>(problem, problem.heads / problem.together)),
        first_head(static_cast<int>(blockIdx.x % (problem.heads / problem.together)) * problem.together),
        end_head(first_head + problem.together) {}

  // Two tiles for each run of keys, after the block's own tokens of a third matrix if it wants those.
  template <bool kWithThird, class Block>
  __device__ void load(const Problem& problem, Block& block, Loader loader) const {
    const int start = this->row.start;
    for (int head = first_head; head < end_head; ++head) {
      if (loader == kOwnedLoader) block.load_owned(start + this->first, head);
      if (loader != kPassingLoader) continue;
      for (int i = 0; kWithThird && i < Shape::kOwned; i += Shape::kPassing) {
        block.load_passing(2, start + this->first + i, head);
      }
      for (int key = this->begin; key < this->end; key += Shape::kPassing) {
        block.load_passing(0, start + key, head / problem.group);
        block.load_passing(1, start + key, head / problem.group);
      }
    }
  }

  int first_head, end_head;
};

template <class Shape>
using ForwardBlock = Block < Shape,
      1, Shape::kWidth<256 ? 2 : 1>;

// Owns queries. Keys and values pass.
template <class Shape>
__global__ void __launch_bounds__(Shape::kAllThreads, 1)
    forward_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) {
  const QueryShare<Shape> share(problem);
  ForwardBlock<Shape> block(maps);
  const auto attend = [&](int head) {
    RunningSoftmax<Shape> softmax(problem, head);
    Sums<Shape> out;
    const Slot queries = block.owned.next_full();
    for (int key = share.begin; key < share.end; key += Shape::kPassing) {
      const bool last = key + Shape::kPassing >= share.end;
      if (!share.meets(share.first + block.first_of_group(), kGroupTokens, key)) {
        if (last) queries.release();
        block.skip(2);
        continue;
      }
      Scores<Shape> scores;
      const Slot keys = block.passing.next_full();
      block.start_scores(scores, queries, 0, keys);
      finish_products<0>(scores);
      keys.release();
      if (last) queries.release();
      share.mask(scores, key);
      softmax.weigh(scores, out);
      const Slot values = block.passing.next_full();
      block.start_mixing(out, scores, values);
      finish_products<0>(out);
      values.release();
    }
    softmax.normalise(out, share);
    block.store(out, tokens_of(problem, problem.out, share.row, head, share.warp_first));
  };
  block.run([&](Loader loader) { share.template load<false>(problem, block, loader); },
            [&] {
              for (int head = share.first_head; head < share.end_head; ++head) attend(head);
            });
}

template <class Shape>
using QueryGradientBlock = Block<Shape, 2, Shape::kOwned * Shape::kWidth <= 128 * 128 ? 2 : 1>;

// A query's output times its gradient is on the diagonal of one more product, which waits for no load.
template <class Shape>
__device__ void complete_summaries(OwnedSummaries<Shape>& summaries, const QueryShare<Shape>& share,
                                   QueryGradientBlock<Shape>& block, const Slot& own) {
  float dots[2] = {};
#pragma unroll 1
  for (int first = 0; first < Shape::kOwned; first += Shape::kPassing) {
    const Slot outputs = block.passing.next_full();
    if (first < block.first_of_group() + kGroupTokens && block.first_of_group() < first + Shape::kPassing) {
      Scores<Shape> products;
      block.start_scores(products, own, 1, outputs);
      finish_products<0>(products);
      products.for_each([&](float product, int row, int column) {
        if (column == share.token_of(row) - share.first - first - first_column()) dots[row] = product;
      });
    }
    outputs.release();
  }
  summaries.complete(0, dots[0]);
  summaries.complete(1, dots[1]);
}

// Owns queries and their outputs' gradients. Their outputs pass, and then values and keys. Also writes the summaries.
template <class Shape>
__global__ void __launch_bounds__(Shape::kAllThreads, 1)
    query_gradient_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Maps maps) {
  const QueryShare<Shape> share(problem);
  QueryGradientBlock<Shape> block(maps);
  const auto differentiate = [&](int head) {
    OwnedSummaries<Shape> summaries(problem, share, head);
    const Slot own = block.owned.next_full();
    complete_summaries(summaries, share, block, own);
    Sums<Shape> gradient;
    for (int key = share.begin; key < share.end; key += Shape::kPassing) {
      const bool last = key + Shape::kPassing >= share.end;
      if (!share.meets(share.first + block.first_of_group(), kGroupTokens, key)) {
        if (last) own.release();
        block.skip(2);
        continue;
      }
      Scores<Shape> slopes;
      Scores<Shape> scores;
      const Slot values = block.passing.next_full();
      block.start_scores(slopes, own, 1, values);
      const Slot keys = block.passing.next_full();
      block.start_scores(scores, own, 0, keys);
      finish_products<1>(slopes);
      values.release();
      finish_products<0>(scores);
      if (last) own.release();
      share.mask(scores, key);
      summaries.to_probabilities(scores);
      summaries.through_softmax(slopes, scores);
      block.start_mixing(gradient, slopes, keys);
      finish_products<0>(gradient);
      keys.release();
    }
    gradient.for_each([&](float& sum, int, int) { sum *= problem.scale; });
    block.store(gradient, tokens_of(problem, problem.d_q, share.row, head, share.warp_first));
  };
  block.run([&](Loader loader) { share.template load<true>(problem, block, loader); },
            [&] {
              for (int head = share.first_head; head < share.end_head; ++head) differentiate(head);
            });
}

}  // namespace spillway::attention::hopper
