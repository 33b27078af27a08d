#pragma once

#include "runtime/cuda/attention/owned.cuh"
#include "runtime/cuda/attention/softmax.cuh"

namespace spillway::attention {

// Calls body(first key, keys, values) for each tile that the warp's queries meet, while the next tile is on its way.
// The two tiles and their successors lie from `room` on.
template <class Shape, class Body>
__device__ void for_each_key_tile(const Problem& problem, const Share<Shape, true>& share, int query_head,
                                  uint32_t room, const Body& body) {
  const int head = query_head / problem.group;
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
    if (share.warp_meets(key)) body(key, keys, keys + Shape::kPassingBytes);
  }
}

template <class Shape>
constexpr int kForwardBytes = OwnedTokens<Shape>::kBytes + 4 * Shape::kPassingBytes;

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    forward_kernel(const __grid_constant__ Problem problem) {
  const Share<Shape, true> share(problem, tile_of_block<Shape>(problem, problem.together));
  const int head = head_of_block(problem);
  const auto owned = [&](const Heads& matrix) { return tokens_of(problem, matrix, share.row, head, share.first); };
  OwnedTokens<Shape> queries(shared_memory());
  queries.start(owned(problem.q));

  RunningSoftmax<Shape> softmax(problem, head);
  Sums<Shape> out;
  const uint32_t room = shared_memory() + OwnedTokens<Shape>::kBytes;
  for_each_key_tile(problem, share, head, room, [&](int key, uint32_t keys, uint32_t values) {
    Scores<Shape> scores = queries.times(keys);
    queries.join(scores);
    share.mask(scores, key);
    softmax.weigh(scores, out);
    mix<Shape>(out, scores, values);
  });
  softmax.normalise(out, share);
  queries.replace(out, owned(problem.out));
}

}  // namespace spillway::attention
