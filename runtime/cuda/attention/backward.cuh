#pragma once

// One kernel sums the queries' gradients, and a second those of keys and values. Both work out the scores, which makes
// seven products of five, but no sum needs atomic additions or a copy in fp32.

#include "runtime/cuda/attention/forward.cuh"

namespace spillway::attention {

// This lane's part of the dot product of a token's two heads, within the warp's slice. A branch would make each load
// wait for the last.
template <class Shape>
__device__ float part_of_dot(const Corner& a, const Corner& b, int token) {
  struct alignas(16) Piece {
    typename Shape::Element at[8];
  };
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Shape::kSliceWidth; i += 32) {
    const int wanted = Shape::slice() * Shape::kSliceWidth + i + 4 * first_column();
    const int row = min(token, a.rows - 1);
    const int column = min(wanted, a.cols - 8);
    const Piece x = *reinterpret_cast<const Piece*>(a.data + row * a.stride + column);
    const Piece y = *reinterpret_cast<const Piece*>(b.data + row * b.stride + column);
    float term = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) term = fmaf(widen(x.at[j]), widen(y.at[j]), term);
    sum += wanted == column ? term : 0;
  }
  return sum;
}

template <class Shape>
constexpr int kQueryGradientBytes = 2 * OwnedTokens<Shape>::kBytes + 4 * Shape::kPassingBytes;

// Also writes the summaries.
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    query_gradient_kernel(const __grid_constant__ Problem problem) {
  const Share<Shape, true> share(problem, tile_of_block<Shape>(problem, problem.together));
  const int head = head_of_block(problem);
  const auto owned = [&](const Heads& matrix) { return tokens_of(problem, matrix, share.row, head, share.first); };
  OwnedTokens<Shape> queries(shared_memory());
  OwnedTokens<Shape> out_gradients(shared_memory() + OwnedTokens<Shape>::kBytes);
  queries.start(owned(problem.q));
  out_gradients.start(owned(problem.d_out));

  OwnedSummaries<Shape> summaries(problem, share, head);
  Scores<Shape> dots;
#pragma unroll
  for (int row = 0; row < dots.kRows; ++row) {
    dots(row, 0) = part_of_dot<Shape>(owned(problem.out), owned(problem.d_out), share.token_of(row) - share.first);
  }
  queries.offer(dots);
  queries.join(dots);
#pragma unroll
  for (int row = 0; row < dots.kRows; ++row) summaries.complete(row, dots(row, 0));

  Sums<Shape> gradient;
  const uint32_t room = shared_memory() + 2 * OwnedTokens<Shape>::kBytes;
  for_each_key_tile(problem, share, head, room, [&](int key, uint32_t keys, uint32_t values) {
    Scores<Shape> scores = queries.times(keys);
    share.mask(scores, key);  // Its branch comes first, so that the next product overlaps the exponentials.
    Scores<Shape> slopes = out_gradients.times(values);
    queries.join(scores);
    out_gradients.join(slopes);
    summaries.to_probabilities(scores);
    summaries.through_softmax(slopes, scores);
    mix<Shape>(gradient, slopes, keys);
  });
  gradient.for_each([&](float& sum, int, int) { sum *= problem.scale; });
  queries.replace(gradient, owned(problem.d_q));
}

// A stage holds a tile of queries, one of their outputs' gradients, and their summaries.
template <class Shape>
constexpr int kQueryStageBytes = 2 * Shape::kPassingBytes + PassingSummaries<Shape>::kBytes;

template <class Shape>
constexpr int kKeyGradientBytes = 2 * OwnedTokens<Shape>::kBytes + 2 * kQueryStageBytes<Shape>;

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    key_gradient_kernel(const __grid_constant__ Problem problem) {
  static_assert(kQueryStageBytes<Shape> % 128 == 0);
  const Share<Shape, false> share(problem, tile_of_block<Shape>(problem, problem.together));
  const int key_head = head_of_block(problem);
  const auto owned = [&](const Heads& matrix) { return tokens_of(problem, matrix, share.row, key_head, share.first); };
  OwnedTokens<Shape> keys(shared_memory());
  OwnedTokens<Shape> values(shared_memory() + OwnedTokens<Shape>::kBytes);
  keys.start(owned(problem.k));
  values.start(owned(problem.v));

  const auto summaries_after = [&](uint32_t queries) {
    return PassingSummaries<Shape>(problem, queries + 2 * Shape::kPassingBytes);
  };
  const auto start = [&](int head, int query, uint32_t queries) {
    start_tokens<Shape, Shape::kPassing>(queries, tokens_of(problem, problem.q, share.row, head, query));
    start_tokens<Shape, Shape::kPassing>(queries + Shape::kPassingBytes,
                                         tokens_of(problem, problem.d_out, share.row, head, query));
    const auto token = static_cast<int>(threadIdx.x);
    if (token < Shape::kPassing) summaries_after(queries).start(share.row, head, query, token);
  };

  Sums<Shape> of_keys;
  Sums<Shape> of_values;
  const auto add = [&](int query, uint32_t queries) {
    const uint32_t out_gradients = queries + Shape::kPassingBytes;
    Scores<Shape> scores = keys.times(queries);
    share.mask(scores, query);
    Scores<Shape> slopes = values.times(out_gradients);
    keys.join(scores);
    values.join(slopes);
    summaries_after(queries).to_probabilities(scores);
    summaries_after(queries).through_softmax(slopes, scores);
    mix<Shape>(of_values, scores, out_gradients);
    mix<Shape>(of_keys, slopes, queries);
  };

  // From the row's end, where all of its blocks then read the same tiles at about the same time.
  const uint32_t room = shared_memory() + 2 * OwnedTokens<Shape>::kBytes;
  int next = (share.end - 1) / Shape::kPassing * Shape::kPassing;
  int member = 0;
  start(key_head * problem.group, next, room);
  uint32_t stage = 0;
  while (next >= share.begin) {
    const int query = next;
    const uint32_t queries = room + stage;
    stage ^= kQueryStageBytes<Shape>;
    if (++member == problem.group) {
      member = 0;
      next -= Shape::kPassing;
    }
    commit_copies();
    finish_copies<0>();
    if (next >= share.begin) start(key_head * problem.group + member, next, room + stage);
    if (share.warp_meets(query)) add(query, queries);
  }

  of_keys.for_each([&](float& sum, int, int) { sum *= problem.scale; });
  keys.replace(of_keys, owned(problem.d_k));
  values.replace(of_values, owned(problem.d_v));
}

}  // namespace spillway::attention
