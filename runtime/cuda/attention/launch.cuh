#pragma once

#include "runtime/cuda/attention/backward.cuh"
#include "runtime/cuda/check.h"

namespace spillway::attention {

// A few heads at a time go through all tiles: enough to even out the blocks' work, and so few that their tokens stay in
// the cache.
template <class Shape, int kSharedBytes>
void launch(void (*kernel)(Problem), Problem problem, int heads, cudaStream_t stream) {
  static_assert(kSharedBytes <= kMostSharedBytes);
  problem.together = largest_divisor(heads, 8);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes), "attention");
  const dim3 grid(problem.together * problem.tiles(Shape::kOwned), heads / problem.together);
  kernel<<<grid, Shape::kThreads, kSharedBytes, stream>>>(problem);
  check_launch("attention");
}

template <class Shape>
void launch_forward(const Problem& problem, cudaStream_t stream) {
  launch<Shape, kForwardBytes<Shape>>(forward_kernel<Shape>, problem, problem.heads, stream);
}

template <class Shape>
void launch_query_gradient(const Problem& problem, cudaStream_t stream) {
  launch<Shape, kQueryGradientBytes<Shape>>(query_gradient_kernel<Shape>, problem, problem.heads, stream);
}

template <class Shape>
void launch_key_gradient(const Problem& problem, cudaStream_t stream) {
  launch<Shape, kKeyGradientBytes<Shape>>(key_gradient_kernel<Shape>, problem, problem.heads / problem.group, stream);
}

}  // namespace spillway::attention
