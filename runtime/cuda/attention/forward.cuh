#pragma once

#include <cfloat>

#include "runtime/cuda/attention/share.cuh"

namespace spillway::attention {

// Calls body(first key, keys, values) for each tile that the warp's queries meet, while the next tile is on its way.
// The two tiles and their successors lie from `room` on.
template <class Shape, class Body>
__device__ void for_each_key_tile(const Problem& problem, const Share<Shape, true>& share, uint32_t room,
                                  const Body& body) {
  const int head = share.head / problem.group;
  const auto start = [&](int key, uint32_t keys) {
    start_tokens<Shape, Shape::kPassing>(keys, tokens_of(problem, problem.k, share.row, head, key));
    start_tokens<Shape, Shape::kPassing>(keys + Shape::kPassingBytes,
                                         tokens_of(problem, problem.v, share.row, head, key));
  };
  start(share.begin, room);
  uint32_t stage = 0;
  for (int key = share.begin; key < share.end; key += Shape::kPassing) {
    const uint32_t keys = room + stage;
    stage ^= 2 * Shape::kPassingBytes;
    commit_copies();
    finish_copies<0>();
    if (key + Shape::kPassing < share.end) start(key + Shape::kPassing, room + stage);
    if (share.meets(key)) body(key, keys, keys + Shape::kPassingBytes);
  }
}

template <class Shape>
constexpr int kForwardBytes = Shape::kOwnedBytes + 4 * Shape::kPassingBytes;

// The softmax is taken on the way: sums so far are scaled down whenever a query meets a larger score.
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    forward_kernel(const __grid_constant__ Problem problem) {
  constexpr int kRows = Sums<Shape>::kRows;
  const Share<Shape, true> share(problem);
  const uint32_t memory = shared_memory();
  const uint32_t queries = memory + warp() * Shape::kWarpTokens * Shape::kRowBytes;
  start_tokens<Shape, Shape::kOwned>(memory, tokens_of(problem, problem.q, share.row, share.head, share.first));

  const float scale = problem.scale * kLog2OfE;
  Sums<Shape> out;
  float largest[kRows];     // Of the scaled scores.
  float total[kRows] = {};  // Of this lane's exponentials.
  const float sink = problem.sink<typename Shape::Element>(share.head);
#pragma unroll
  for (float& value : largest) value = fmaxf(sink, -FLT_MAX);

  for_each_key_tile(problem, share, memory + Shape::kOwnedBytes, [&](int key, uint32_t keys, uint32_t values) {
    Scores<Shape> scores = scores_of<Shape>(queries, keys);
    share.mask(scores, key);
    float top[kRows] = {};
    scores.for_each([&](float score, int row, int column) { top[row] = column == 0 ? score : fmaxf(top[row], score); });
    float shrink[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float before = largest[row];
      largest[row] = fmaxf(before, largest_of_row(top[row]) * scale);
      shrink[row] = power_of_two(before - largest[row]);
      total[row] *= shrink[row];
    }
    out.for_each([&](float& sum, int row, int) { sum *= shrink[row]; });
    scores.for_each([&](float& score, int row, int) {
      score = power_of_two(fmaf(score, scale, -largest[row]));
      total[row] += score;
    });
    mix<Shape>(out, scores, values);
  });

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float sum = sum_of_row(total[row]) + power_of_two(sink - largest[row]);
    total[row] = 1 / sum;
    const int token = share.warp_first + out.row_in_warp(row);
    if (token < share.row.length && first_column() == 0) {
      problem.statistics[int64_t{share.row.start + token} * problem.heads + share.head] =
          (largest[row] + __log2f(sum)) * (1 / kLog2OfE);
    }
  }
  out.for_each([&](float& sum, int row, int) { sum *= total[row]; });
  store<typename Shape::Element>(out, queries,
                                 tokens_of(problem, problem.out, share.row, share.head, share.warp_first));
}

}  // namespace spillway::attention
