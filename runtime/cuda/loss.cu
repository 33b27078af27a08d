#include <cfloat>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/loss.h"

namespace spillway {
namespace {

// A block a row. The second pass finds the row in the cache.
template <class T, int N>
__global__ void cross_entropy_kernel(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) {
  T* x = logits.row<T>(blockIdx.x);
  const int count = static_cast<int>(logits.cols);
  const int32_t label = labels[blockIdx.x];
  const int step = blockDim.x * N;
  if (label < 0) {
    for (int column = threadIdx.x * N; column < count; column += step) Vector<T, N>{}.store(x + column);
    if (threadIdx.x == 0) losses[blockIdx.x] = 0;
    return;
  }
  const float target = widen(x[label]);
  float largest = -FLT_MAX;
  float sum = 0;
#pragma unroll 2
  for (int column = threadIdx.x * N; column < count; column += step) {
    const auto values = Vector<T, N>::load(x + column);
    const float before = largest;
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, values[i]);
    sum *= exponential<T>(before - largest);
    for (int i = 0; i < N; ++i) sum += exponential<T>(values[i] - largest);
  }
  const float top = largest_in_row(largest);
  sum = sum_row(sum * exponential<T>(largest - top));
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(sum) + (top - target);
  const float share = 1 / sum;
  const float scale = weights.of(blockIdx.x);
#pragma unroll 2
  for (int column = threadIdx.x * N; column < count; column += step) {
    auto values = Vector<T, N>::load(x + column);
    for (int i = 0; i < N; ++i) {
      values.set(i, (exponential<T>(values[i] - top) * share - (column + i == label ? 1.0F : 0.0F)) * scale);
    }
    values.store(x + column);
  }
}

constexpr int kThreads = 512;

template <class T>
__global__ void summarize_kernel(LogitShare share, LogitSummary* out) {
  const T* x = share.logits.row<T>(blockIdx.x);
  float largest = -FLT_MAX;
  for (int i = threadIdx.x; i < share.logits.cols; i += kThreads) largest = fmaxf(largest, widen(x[i]));
  largest = largest_in_row(largest);
  float sum = 0;
  for (int i = threadIdx.x; i < share.logits.cols; i += kThreads) sum += exponential<T>(widen(x[i]) - largest);
  sum = sum_row(sum);
  const int32_t label = share.labels[blockIdx.x] - share.first;
  if (threadIdx.x == 0)
    out[blockIdx.x] = {largest + logf(sum), label >= 0 && label < share.logits.cols ? widen(x[label]) : 0};
}

template <class T>
__global__ void split_cross_entropy_kernel(LogitShare share, const LogitSummary* summaries, int ranks,
                                           LossWeights weights, float* losses) {
  const LogitSummary whole = join_summaries(summaries + blockIdx.x, ranks, share.logits.rows);
  const int32_t label = share.labels[blockIdx.x];
  const float scale = weights.of(blockIdx.x);
  if (threadIdx.x == 0) losses[blockIdx.x] = label < 0 ? 0 : whole.log_sum - whole.target;
  T* x = share.logits.row<T>(blockIdx.x);
  for (int i = threadIdx.x; i < share.logits.cols; i += kThreads) {
    const float target = i + share.first == label ? 1 : 0;
    x[i] = narrow<T>(label < 0 ? 0 : (exponential<T>(widen(x[i]) - whole.log_sum) - target) * scale);
  }
}

class CudaLossKernels final : public OnStream<LossKernels> {
 public:
  using OnStream::OnStream;

  void cross_entropy(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) override {
    with_vectors(logits.type, logits.cols % kWide == 0 && rows_aligned({logits}), [&]<class T, int N>() {
      // The more threads a row has, the fewer rows share the cache.
      const int threads = logits.cols >= 16384 ? 1024 : 256;
      cross_entropy_kernel<T, N><<<logits.rows, threads, 0, stream_>>>(logits, labels, weights, losses);
    });
    check_launch("cross-entropy");
  }

  void summarize_logits(const LogitShare& share, LogitSummary* out) override {
    with_type(share.logits.type,
              [&]<class T>(T) { summarize_kernel<T><<<share.logits.rows, kThreads, 0, stream_>>>(share, out); });
    check_launch("summarizing logits");
  }

  void split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks, LossWeights weights,
                           float* losses) override {
    with_type(share.logits.type, [&]<class T>(T) {
      split_cross_entropy_kernel<T>
          <<<share.logits.rows, kThreads, 0, stream_>>>(share, summaries, ranks, weights, losses);
    });
    check_launch("split cross-entropy");
  }
};

}  // namespace

std::unique_ptr<LossKernels> LossKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaLossKernels>(context);
}

}  // namespace spillway
