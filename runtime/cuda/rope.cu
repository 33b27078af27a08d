#include <algorithm>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/rope.h"

namespace spillway {
namespace {

// A Rotary as a kernel's argument.
struct Turns {
  explicit Turns(const Rotary& rotary)
      : pairs(static_cast<int>(rotary.frequencies.size())),
        has_long(!rotary.long_frequencies.empty()),
        trained_positions(rotary.trained_positions),
        scale(rotary.scale),
        query_growth(rotary.query_growth) {
    std::copy(rotary.frequencies.begin(), rotary.frequencies.end(), frequencies[0]);
    std::copy(rotary.long_frequencies.begin(), rotary.long_frequencies.end(), frequencies[1]);
  }

  int pairs;
  bool has_long;
  int32_t trained_positions;
  float scale, query_growth;
  float frequencies[2][kMostRopePairs] = {};
};

// A block a token: its angles are worked out once and serve all heads.
template <class T, int N>
__global__ void rotate_kernel(Matrix heads, const __grid_constant__ Turns turns, Rotation rotation) {
  __shared__ __align__(16) float cosines[kMostRopePairs];
  __shared__ __align__(16) float sines[kMostRopePairs];
  const int pairs = turns.pairs;
  const int32_t position = rotation.positions[blockIdx.x];
  const bool is_long = turns.has_long && length_of_row_with(blockIdx.x, rotation.rows) > turns.trained_positions;
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    float sine, cosine;
    sincosf(static_cast<float>(position) * turns.frequencies[is_long][i], &sine, &cosine);
    cosines[i] = cosine * turns.scale;
    sines[i] = sine * (rotation.inverse ? -turns.scale : turns.scale);
  }
  __syncthreads();
  const float of_queries = query_factor(turns.query_growth, position, turns.trained_positions);
  const int all_pairs = static_cast<int>(heads.cols) / rotation.head_size * pairs;
  for (int pair = threadIdx.x * N; pair < all_pairs; pair += blockDim.x * N) {
    const int head = pair / pairs;
    const int within = pair - head * pairs;
    const float factor = head < rotation.query_heads ? of_queries : 1;
    T* first = heads.row<T>(blockIdx.x) + head * rotation.head_size + within;
    auto x = Vector<T, N>::load(first);
    auto y = Vector<T, N>::load(first + pairs);
    const auto cosine = Vector<float, N>::load(cosines + within);
    const auto sine = Vector<float, N>::load(sines + within);
    for (int i = 0; i < N; ++i) {
      const float old_x = x[i] * factor;
      const float old_y = y[i] * factor;
      x.set(i, old_x * cosine[i] - old_y * sine[i]);
      y.set(i, old_y * cosine[i] + old_x * sine[i]);
    }
    x.store(first);
    y.store(first + pairs);
  }
}

constexpr int kTokensABlock = 16;

// A thread a pair.
__global__ void tabulate_kernel(const __grid_constant__ Turns turns, const int32_t* positions, Matrix table) {
  const float frequency = turns.frequencies[0][threadIdx.x];
  const int64_t first = int64_t{blockIdx.x} * kTokensABlock;
  for (int64_t token = first + threadIdx.y; token < min(first + kTokensABlock, table.rows); token += blockDim.y) {
    float sine, cosine;
    sincosf(static_cast<float>(positions[token]) * frequency, &sine, &cosine);
    table.row<float>(token)[threadIdx.x] = cosine * turns.scale;
    table.row<float>(token)[turns.pairs + threadIdx.x] = sine * turns.scale;
  }
}

class CudaRopeKernels final : public OnStream<RopeKernels> {
 public:
  using OnStream::OnStream;

  void rotate(Matrix heads, const Rotary& rotary, const Rotation& rotation) override {
    const Turns turns(rotary);
    const bool wide = (turns.pairs | rotation.head_size) % kWide == 0 && rows_aligned({heads});
    with_vectors(heads.type, wide, [&]<class T, int N>() {
      rotate_kernel<T, N><<<heads.rows, 128, 0, stream_>>>(heads, turns, rotation);
    });
    check_launch("rope");
  }

  void tabulate(const Rotary& rotary, const int32_t* positions, Matrix table) override {
    const Turns turns(rotary);
    tabulate_kernel<<<ceil_div<int64_t>(table.rows, kTokensABlock), dim3(turns.pairs, 4), 0, stream_>>>(
        turns, positions, table);
    check_launch("rope's table");
  }
};

}  // namespace

std::unique_ptr<RopeKernels> RopeKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaRopeKernels>(context);
}

}  // namespace spillway
