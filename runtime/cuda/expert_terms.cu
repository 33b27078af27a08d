#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/expert_terms.h"

namespace spillway {
namespace {

// A block serves kLanes vectors of the slots of expert blockIdx.y, and its warps take those slots in turn.
constexpr int kLanes = 32;
constexpr int kWarps = 16;

__device__ int64_t first_slot(const int32_t* counts) {
  int before = 0;
  for (unsigned expert = threadIdx.x; expert < blockIdx.y; expert += kLanes) before += counts[expert];
  return __reduce_add_sync(~0U, before);
}

template <class T, int N>
__global__ void add_biases_kernel(Matrix sorted, const int32_t* counts, Matrix biases) {
  const int64_t first = first_slot(counts);
  const int64_t end = first + counts[blockIdx.y];
  const int column = (blockIdx.x * kLanes + threadIdx.x) * N;
  if (column >= sorted.cols) return;
  const auto bias = Vector<T, N>::load(biases.row<T>(blockIdx.y) + column);
  for (int64_t slot = first + blockIdx.z * kWarps + threadIdx.y; slot < end; slot += kWarps * gridDim.z) {
    auto values = Vector<T, N>::load(sorted.row<T>(slot) + column);
    for (int i = 0; i < N; ++i) values.set(i, values[i] + bias[i]);
    values.store(sorted.row<T>(slot) + column);
  }
}

template <class T, int N>
__global__ void sum_by_expert_kernel(Matrix sorted, const int32_t* counts, Matrix sums) {
  __shared__ float of_warp[kWarps][N][kLanes];
  const int64_t first = first_slot(counts);
  const int column = (blockIdx.x * kLanes + threadIdx.x) * N;
  const int64_t end = column < sorted.cols ? first + counts[blockIdx.y] : 0;
  float mine[N] = {};
#pragma unroll 4
  for (int64_t slot = first + threadIdx.y; slot < end; slot += kWarps) {
    const auto values = Vector<T, N>::load(sorted.row<T>(slot) + column);
    for (int i = 0; i < N; ++i) mine[i] += values[i];
  }
  for (int i = 0; i < N; ++i) of_warp[threadIdx.y][i][threadIdx.x] = mine[i];
  __syncthreads();
  if (threadIdx.y >= N || column >= sorted.cols) return;
  float sum = 0;
  for (const auto& warp : of_warp) sum += warp[threadIdx.y][threadIdx.x];
  sums.row<float>(blockIdx.y)[column + threadIdx.y] = sum;
}

constexpr int kThreads = 1024;

template <class T>
__global__ void scale_slots_kernel(const float* weights, const int32_t* experts, int64_t slots, const T* scales,
                                   float* out) {
  const int64_t slot = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (slot < slots) out[slot] = weights[slot] * widen(scales[experts[slot]]);
}

// A block an expert.
__global__ void sum_slots_kernel(const float* a, const float* b, const int32_t* experts, int64_t slots, float* sums) {
  float sum = 0;
  for (int64_t slot = threadIdx.x; slot < slots; slot += kThreads) {
    if (experts[slot] == blockIdx.x) sum += a[slot] * b[slot];
  }
  sum = sum_row(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

class CudaExpertTermKernels final : public OnStream<ExpertTermKernels> {
 public:
  using OnStream::OnStream;

  void add_biases(Matrix sorted, const int32_t* counts, Matrix biases) override {
    constexpr int kBlocksAnExpert = 8;  // So that one busy expert still fills the GPU.
    with_vectors(sorted.type, sorted.cols % kWide == 0 && rows_aligned({sorted, biases}), [&]<class T, int N>() {
      const dim3 blocks(ceil_div<int64_t>(sorted.cols, kLanes * N), biases.rows, kBlocksAnExpert);
      add_biases_kernel<T, N><<<blocks, dim3(kLanes, kWarps), 0, stream_>>>(sorted, counts, biases);
    });
    check_launch("experts' biases");
  }

  void sum_by_expert(Matrix sorted, const int32_t* counts, Matrix sums) override {
    with_vectors(sorted.type, sorted.cols % kWide == 0 && rows_aligned({sorted}), [&]<class T, int N>() {
      const dim3 blocks(ceil_div<int64_t>(sorted.cols, kLanes * N), sums.rows);
      sum_by_expert_kernel<T, N><<<blocks, dim3(kLanes, kWarps), 0, stream_>>>(sorted, counts, sums);
    });
    check_launch("sums by expert");
  }

  void scale_slots(const float* weights, std::span<const int32_t> experts, Matrix scales, float* out) override {
    const auto slots = static_cast<int64_t>(experts.size());
    with_type(scales.type, [&]<class T>(T) {
      scale_slots_kernel<T><<<ceil_div<int64_t>(slots, kThreads), kThreads, 0, stream_>>>(weights, experts.data(),
                                                                                          slots, scales.row<T>(0), out);
    });
    check_launch("experts' scales");
  }

  void sum_slots(const float* a, const float* b, std::span<const int32_t> experts, std::span<float> sums) override {
    sum_slots_kernel<<<sums.size(), kThreads, 0, stream_>>>(a, b, experts.data(), experts.size(), sums.data());
    check_launch("sums of slots");
  }
};

}  // namespace

std::unique_ptr<ExpertTermKernels> ExpertTermKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaExpertTermKernels>(context);
}

}  // namespace spillway
