#pragma once

// One kernel sums the queries' gradients, and a second those of keys and values. Both work out the scores, which makes
// seven products of five, but no sum needs atomic additions or a copy in fp32.

#include "runtime/cuda/attention/forward.cuh"

namespace spillway::attention {

// This lane's part of the dot product of a token's two heads.
template <class Shape>
__device__ float part_of_dot(const Corner& a, const Corner& b, int token) {
  struct alignas(16) Piece {
    typename Shape::Element at[8];
  };
  float sum = 0;
#pragma unroll
  for (int i = 0; i < Shape::kWidth; i += 32) {
    const int column = i + 4 * first_column();
    if (token >= a.rows || column >= a.cols) continue;
    const Piece x = *reinterpret_cast<const Piece*>(a.data + token * a.stride + column);
    const Piece y = *reinterpret_cast<const Piece*>(b.data + token * b.stride + column);
#pragma unroll
    for (int j = 0; j < 8; ++j) sum = fmaf(widen(x.at[j]), widen(y.at[j]), sum);
  }
  return sum;
}

template <class Shape>
constexpr int kQueryGradientBytes = 2 * Shape::kOwnedBytes + 4 * Shape::kPassingBytes;

// Also writes the summaries.
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    query_gradient_kernel(const __grid_constant__ Problem problem) {
  constexpr int kRows = Sums<Shape>::kRows;
  const Share<Shape, true> share(problem);
  const auto owned = [&](const Heads& matrix, int first) {
    return tokens_of(problem, matrix, share.row, share.head, first);
  };
  const uint32_t memory = shared_memory();
  const uint32_t queries = memory + warp() * Shape::kWarpTokens * Shape::kRowBytes;
  start_tokens<Shape, Shape::kOwned>(memory, owned(problem.q, share.first));
  start_tokens<Shape, Shape::kOwned>(memory + Shape::kOwnedBytes, owned(problem.d_out, share.first));

  QuerySummary summaries[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int token = Sums<Shape>::row_in_warp(row);
    summaries[row].mean = sum_of_row(
        part_of_dot<Shape>(owned(problem.out, share.warp_first), owned(problem.d_out, share.warp_first), token));
    if (share.warp_first + token >= share.row.length) continue;
    const int64_t in_piece = share.row.start + share.warp_first + token;
    summaries[row].log_sum = problem.statistics[in_piece * problem.heads + share.head] * kLog2OfE;
    if (first_column() != 0) continue;
    problem.summaries[int64_t{share.head} * problem.tokens + in_piece] = summaries[row];
    if (problem.sinks == nullptr) continue;
    problem.sink_terms[in_piece * problem.heads + share.head] =
        -power_of_two(problem.sink<typename Shape::Element>(share.head) - summaries[row].log_sum) * summaries[row].mean;
  }

  const float scale = problem.scale * kLog2OfE;
  Sums<Shape> gradient;
  for_each_key_tile(problem, share, memory + 2 * Shape::kOwnedBytes, [&](int key, uint32_t keys, uint32_t values) {
    Scores<Shape> scores = scores_of<Shape>(queries, keys);
    share.mask(scores, key);
    Scores<Shape> slopes = scores_of<Shape>(queries + Shape::kOwnedBytes, values);
    scores.for_each([&](float& score, int row, int column) {
      score = power_of_two(fmaf(score, scale, -summaries[row].log_sum)) * (slopes(row, column) - summaries[row].mean);
    });
    mix<Shape>(gradient, scores, keys);
  });
  gradient.for_each([&](float& sum, int, int) { sum *= problem.scale; });
  store<typename Shape::Element>(gradient, queries, owned(problem.d_q, share.warp_first));
}

// A stage holds a tile of queries, one of their outputs' gradients, and their summaries.
template <class Shape>
constexpr int kQueryStageBytes = 2 * Shape::kPassingBytes + Shape::kPassing * sizeof(QuerySummary);

template <class Shape>
constexpr int kKeyGradientBytes = 2 * Shape::kOwnedBytes + 2 * kQueryStageBytes<Shape>;

// The widest heads leave registers for only one of the two sums, and take a launch for each.
template <class Shape, bool kOfKeys, bool kOfValues>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    key_gradient_kernel(const __grid_constant__ Problem problem) {
  static_assert(kQueryStageBytes<Shape> % 128 == 0);
  const Share<Shape, false> share(problem);
  const auto owned = [&](const Heads& matrix, int first) {
    return tokens_of(problem, matrix, share.row, share.head, first);
  };
  const uint32_t memory = shared_memory();
  const uint32_t keys = memory + warp() * Shape::kWarpTokens * Shape::kRowBytes;
  const uint32_t values = keys + Shape::kOwnedBytes;
  const uint32_t room = memory + 2 * Shape::kOwnedBytes;
  start_tokens<Shape, Shape::kOwned>(memory, owned(problem.k, share.first));
  if (kOfKeys) start_tokens<Shape, Shape::kOwned>(memory + Shape::kOwnedBytes, owned(problem.v, share.first));

  const auto start = [&](int head, int query, uint32_t queries) {
    start_tokens<Shape, Shape::kPassing>(queries, tokens_of(problem, problem.q, share.row, head, query));
    start_tokens<Shape, Shape::kPassing>(queries + Shape::kPassingBytes,
                                         tokens_of(problem, problem.d_out, share.row, head, query));
    const auto token = static_cast<int>(threadIdx.x);
    if (token >= Shape::kPassing) return;
    start_copy<sizeof(QuerySummary)>(
        queries + 2 * Shape::kPassingBytes + token * sizeof(QuerySummary),
        problem.summaries + int64_t{head} * problem.tokens + share.row.start + query + token,
        query + token < share.row.length);
  };

  const float scale = problem.scale * kLog2OfE;
  Sums<Shape> of_keys;
  Sums<Shape> of_values;
  const auto add = [&](int query, uint32_t queries) {
    const uint32_t out_gradients = queries + Shape::kPassingBytes;
    Scores<Shape> scores = scores_of<Shape>(keys, queries);
    share.mask(scores, query);
    Scores<Shape> slopes;
    if (kOfKeys) slopes = scores_of<Shape>(values, out_gradients);
#pragma unroll
    for (int column = 0; column < Shape::kPassing; column += 8) {
      const uint4 two =
          load_shared(out_gradients + Shape::kPassingBytes + (column + first_column()) * sizeof(QuerySummary));
      const QuerySummary summaries[] = {{__uint_as_float(two.x), __uint_as_float(two.y)},
                                        {__uint_as_float(two.z), __uint_as_float(two.w)}};
#pragma unroll
      for (int i = 0; i < 2 * Scores<Shape>::kRows; ++i) {
        float& score = scores(i / 2, column + i % 2);
        float& slope = slopes(i / 2, column + i % 2);
        score = power_of_two(fmaf(score, scale, -summaries[i % 2].log_sum));
        slope = score * (slope - summaries[i % 2].mean);
      }
    }
    if (kOfValues) mix<Shape>(of_values, scores, out_gradients);
    if (kOfKeys) mix<Shape>(of_keys, slopes, queries);
  };

  // Each head of the group passes in turn.
  int head = share.head * problem.group;
  const int end_head = head + problem.group;
  start(head, share.begin, room);
  uint32_t stage = 0;
  for (int next = share.begin; head < end_head;) {
    const int query = next;
    const uint32_t queries = room + stage;
    stage ^= kQueryStageBytes<Shape>;
    next += Shape::kPassing;
    if (next >= share.end) {
      next = share.begin;
      ++head;
    }
    commit_copies();
    finish_copies<0>();
    if (head < end_head) start(head, next, room + stage);
    if (share.meets(query)) add(query, queries);
  }

  if (kOfKeys) {
    of_keys.for_each([&](float& sum, int, int) { sum *= problem.scale; });
    store<typename Shape::Element>(of_keys, keys, owned(problem.d_k, share.warp_first));
  }
  if (kOfValues) store<typename Shape::Element>(of_values, values, owned(problem.d_v, share.warp_first));
}

}  // namespace spillway::attention
