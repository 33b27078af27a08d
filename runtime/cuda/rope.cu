#include <algorithm>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/rope.h"

namespace spillway {
namespace {

struct Frequencies {
  float at[kMostRopePairs];
};

// A block a token: its angles are worked out once and serve all heads.
template <class T, int N>
__global__ void rotate_kernel(Matrix heads, const int32_t* positions, const __grid_constant__ Frequencies frequencies,
                              int pairs, float cosine_scale, float sine_scale) {
  __shared__ __align__(16) float cosines[kMostRopePairs];
  __shared__ __align__(16) float sines[kMostRopePairs];
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    float sine, cosine;
    sincosf(static_cast<float>(positions[blockIdx.x]) * frequencies.at[i], &sine, &cosine);
    cosines[i] = cosine * cosine_scale;
    sines[i] = sine * sine_scale;
  }
  __syncthreads();
  for (int pair = threadIdx.x * N; pair < heads.cols / 2; pair += blockDim.x * N) {
    const int within = pair % pairs;
    T* first = heads.row<T>(blockIdx.x) + 2 * (pair - within) + within;
    auto x = Vector<T, N>::load(first);
    auto y = Vector<T, N>::load(first + pairs);
    const auto cosine = Vector<float, N>::load(cosines + within);
    const auto sine = Vector<float, N>::load(sines + within);
    for (int i = 0; i < N; ++i) {
      const float old_x = x[i];
      x.set(i, old_x * cosine[i] - y[i] * sine[i]);
      y.set(i, y[i] * cosine[i] + old_x * sine[i]);
    }
    x.store(first);
    y.store(first + pairs);
  }
}

class CudaRopeKernels final : public OnStream<RopeKernels> {
 public:
  using OnStream::OnStream;

  void rotate(Matrix heads, const Rotation& rotation) override {
    Frequencies frequencies{};
    std::copy(rotation.frequencies.begin(), rotation.frequencies.end(), frequencies.at);
    const int pairs = static_cast<int>(rotation.frequencies.size());
    with_vectors(heads.type, pairs % kWide == 0 && rows_aligned({heads}), [&]<class T, int N>() {
      rotate_kernel<T, N><<<heads.rows, 128, 0, stream_>>>(heads, rotation.positions, frequencies, pairs,
                                                           rotation.scale,
                                                           rotation.inverse ? -rotation.scale : rotation.scale);
    });
    check_launch("rope");
  }
};

}  // namespace

std::unique_ptr<RopeKernels> RopeKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaRopeKernels>(context);
}

}  // namespace spillway
