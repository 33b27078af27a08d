#pragma once

#include "runtime/cuda/attention/hopper/keys.cuh"
#include "runtime/cuda/attention/hopper/queries.cuh"
#include "runtime/cuda/check.h"

namespace spillway::attention::hopper {

class Launcher {
 public:
  explicit Launcher(cudaStream_t stream) : stream_(stream) {}

  template <class Shape>
  void forward(const Problem& problem) const {
    const Maps maps{{of_queries<Shape>(problem, problem.q, Shape::kOwned)},
                    {of_keys<Shape>(problem, problem.k), of_keys<Shape>(problem, problem.v)}};
    launch_in_turns<Shape>(forward_kernel<Shape>, ForwardBlock<Shape>::kBytes, problem, maps);
  }

  template <class Shape>
  void query_gradient(const Problem& problem) const {
    const Maps maps{{of_queries<Shape>(problem, problem.q, Shape::kOwned),
                     of_queries<Shape>(problem, problem.d_out, Shape::kOwned)},
                    {of_keys<Shape>(problem, problem.v), of_keys<Shape>(problem, problem.k),
                     of_queries<Shape>(problem, problem.out)}};
    launch_in_turns<Shape>(query_gradient_kernel<Shape>, QueryGradientBlock<Shape>::kBytes, problem, maps);
  }

  template <class Shape>
  void key_gradient(const Problem& problem) const {
    const Maps maps{
        {of_keys<Shape>(problem, problem.k, Shape::kOwned), of_keys<Shape>(problem, problem.v, Shape::kOwned)},
        {of_queries<Shape>(problem, problem.q), of_queries<Shape>(problem, problem.d_out)}};
    launch<Shape>(key_gradient_kernel<Shape>, kKeyGradientBytes<Shape>, problem, maps,
                  kKeyBlocksAHead<Shape> * problem.heads / problem.group);
  }

 private:
  using Kernel = void (*)(Problem, Maps);

  // A block takes some microseconds to start, so it gets as many heads as leave enough blocks to even out their work.
  template <class Shape>
  void launch_in_turns(Kernel kernel, int bytes, Problem problem, const Maps& maps) const {
    constexpr int kFewestBlocks = 480;
    constexpr int kMostTurns = Shape::kWidth < 256 ? 8 : 4;
    const int turns = problem.tiles(Shape::kOwned) * problem.heads / kFewestBlocks;
    problem.together = largest_divisor(problem.heads, std::min(turns, kMostTurns));
    launch<Shape>(kernel, bytes, problem, maps, problem.heads / problem.together);
  }

  template <class Shape>
  void launch(Kernel kernel, int bytes, const Problem& problem, const Maps& maps, int blocks_a_tile) const {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "attention");
    kernel<<<problem.tiles(Shape::kOwned) * blocks_a_tile, Shape::kAllThreads, bytes, stream_>>>(problem, maps);
    check_launch("attention");
  }

  template <class Shape>
  CUtensorMap of_queries(const Problem& problem, const Heads& matrix, int box_tokens = Shape::kPassing) const {
    return map_of(problem, matrix, problem.heads, box_tokens);
  }

  template <class Shape>
  CUtensorMap of_keys(const Problem& problem, const Heads& matrix, int box_tokens = Shape::kPassing) const {
    return map_of(problem, matrix, problem.heads / problem.group, box_tokens);
  }

  // A tile that reaches beyond its row gets the next row's tokens, which the mask leaves out.
  CUtensorMap map_of(const Problem& problem, const Heads& matrix, int heads, int box_tokens) const {
    const int64_t width = int64_t{heads} * problem.head_size;
    return maps_.of({reinterpret_cast<std::byte*>(matrix.data), DType::kBf16, problem.tokens, width, matrix.stride},
                    box_tokens, problem.head_size / kPanelWidth);
  }

  cudaStream_t stream_;
  TileMaps maps_;
};

}  // namespace spillway::attention::hopper
