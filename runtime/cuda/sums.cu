#include <algorithm>

#include "runtime/base/power_sum.h"
#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/sums.h"

namespace spillway {
namespace {

template <class T, int N>
__global__ void accumulate_kernel(RowGrid grid, Matrix term, Matrix sum, RandomKey key, int64_t first) {
  if (grid.outside()) return;
  const int64_t index = grid.row() * sum.cols + grid.vector() * N;
  auto total = Vector<T, N>::load(sum.row<T>(0) + index);
  const auto added = Vector<T, N>::load(term.row<T>(0) + index);
  const auto counter = static_cast<uint32_t>(first + index);
  for (int i = 0; i < N; ++i) total.at[i] = narrow_randomly<T>(total[i] + added[i], key.bits(counter + i));
  total.store(sum.row<T>(0) + index);
}

template <class T, int N>
__global__ void partial_sums_kernel(RowGrid grid, Matrix x, Matrix partials) {
  if (grid.outside()) return;
  Vector<float, N> sums{};
#pragma unroll 4
  for (int64_t row = grid.row(); row < x.rows; row += partials.rows) {
    const auto term = Vector<T, N>::load(x.row<T>(row) + grid.vector() * N);
    for (int i = 0; i < N; ++i) sums.at[i] += term[i];
  }
  sums.store(partials.row<float>(grid.row()) + grid.vector() * N);
}

constexpr int kSumThreads = 1024;

// A block takes blockDim.x columns, and cuts their rows blockDim.y ways.
template <class T>
__global__ void sum_partials_kernel(Matrix partials, GradientSink sink) {
  __shared__ float sums[kSumThreads];
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  float sum = 0;
  if (column < partials.cols) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < partials.rows; row += blockDim.y) sum += partials.row<float>(row)[column];
  }
  float* own = sums + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *own = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += own[half * blockDim.x];
  }
  if (threadIdx.y != 0 || column >= partials.cols) return;
  T& out = sink.values.row<T>(0)[column];
  out = sink.accumulate ? narrow_randomly<T>(widen(out) + sum, sink.key.bits(column)) : narrow<T>(sum);
}

template <Power kPower>
__device__ double join_block(double value) {
  return join_row(value, [](double a, double b) { return join<kPower>(a, b); });
}

template <class T, int N, Power kPower>
__global__ void power_sum_kernel(const T* x, int64_t count, double p, double* partials) {
  double total = 0;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x * N;
#pragma unroll 2
  for (int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N; index < count; index += stride) {
    const auto values = Vector<T, N>::load(x + index);
    if constexpr (kPower == Power::kSquare) {
      float squares = 0;  // Most GPUs are slow at fp64, so it takes one term a vector.
      for (int i = 0; i < N; ++i) squares += values[i] * values[i];
      total += squares;
    } else {
#pragma unroll 1
      for (int i = 0; i < N; ++i) total = join<kPower>(total, power_term<kPower>(values[i], p));
    }
  }
  total = join_block<kPower>(total);
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

template <Power kPower>
__global__ void join_partials_kernel(const double* partials, int count, double* out) {
  double total = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) total = join<kPower>(total, partials[i]);
  total = join_block<kPower>(total);
  if (threadIdx.x == 0) *out = total;
}

class CudaSumKernels final : public OnStream<SumKernels> {
 public:
  using OnStream::OnStream;

  void accumulate(Matrix term, Matrix sum, RandomKey key, int64_t first) override {
    with_vectors(sum.type, rows_aligned({term, sum}), [&]<class T, int N>() {
      const RowGrid grid(sum.rows, sum.cols, N);
      accumulate_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, term, sum, key, first);
    });
    check_launch("accumulate");
  }

  void partial_sums(Matrix x, Matrix partials) override {
    with_vectors(x.type, rows_aligned({x, partials}), [&]<class T, int N>() {
      const RowGrid grid(partials.rows, x.cols, N);
      partial_sums_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, partials);
    });
    check_launch("partial sums");
  }

  void sum_partials(Matrix partials, const GradientSink& sink) override {
    int across = partials.cols <= 256 ? 8 : 32;
    if (partials.cols == 1) across = 1;
    if (partials.rows <= 16) across = kSumThreads;
    with_type(sink.values.type, [&]<class T>(T) {
      sum_partials_kernel<T>
          <<<ceil_div<int64_t>(partials.cols, across), dim3(across, kSumThreads / across), 0, stream_>>>(partials,
                                                                                                         sink);
    });
    check_launch("sum of partials");
  }

  void power_sum(Matrix x, double p, std::span<double> partials, double* out) override {
    constexpr int kThreads = 256;
    const int64_t count = x.rows * x.cols;
    const int blocks = static_cast<int>(std::min<int64_t>(partials.size(), ceil_div<int64_t>(count, kThreads * kWide)));
    with_power(p, [&]<Power kPower>() {
      with_vectors(x.type, rows_aligned({{x.data, x.type, 1, count}}), [&]<class T, int N>() {
        power_sum_kernel<T, N, kPower><<<blocks, kThreads, 0, stream_>>>(x.row<T>(0), count, p, partials.data());
      });
      join_partials_kernel<kPower><<<1, kThreads, 0, stream_>>>(partials.data(), blocks, out);
    });
    check_launch("gradient norm");
  }
};

}  // namespace

std::unique_ptr<SumKernels> SumKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaSumKernels>(context);
}

}  // namespace spillway
