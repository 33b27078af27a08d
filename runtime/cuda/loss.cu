#include <cfloat>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/loss.h"

namespace spillway {
namespace {

// LogitShare::capped, with a tanh that is as fine as 16-bit logits need.
template <class T, bool kCapped>
__device__ float logit_of(float x, float cap) {
  if (!kCapped) return x;
  return sizeof(T) == 4 ? cap * tanhf(x / cap) : cap - __fdividef(2 * cap, __expf(x * (2 / cap)) + 1);
}

// A block a row. The second pass finds the row in the cache.
template <class T, int N, bool kCapped>
__global__ void __launch_bounds__(1024) cross_entropy_kernel(LogitShare all, LossWeights weights, float* losses) {
  T* x = all.logits.row<T>(blockIdx.x);
  const int count = static_cast<int>(all.logits.cols);
  const int64_t token = all.token(blockIdx.x);
  const int32_t label = all.labels[token];
  const int step = blockDim.x * N;
  if (label < 0) {
    for (int column = threadIdx.x * N; column < count; column += step) Vector<T, N>{}.store(x + column);
    if (threadIdx.x == 0) losses[token] = 0;
    return;
  }
  const float target = logit_of<T, kCapped>(widen(x[label]), all.cap);
  float largest = -FLT_MAX;
  float sum = 0;
#pragma unroll 2
  for (int column = threadIdx.x * N; column < count; column += step) {
    const auto stored = Vector<T, N>::load(x + column);
    float values[N];
    for (int i = 0; i < N; ++i) values[i] = logit_of<T, kCapped>(stored[i], all.cap);
    const float before = largest;
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, values[i]);
    sum *= exponential<T>(before - largest);
    for (int i = 0; i < N; ++i) sum += exponential<T>(values[i] - largest);
  }
  const float top = largest_in_row(largest);
  sum = sum_row(sum * exponential<T>(largest - top));
  if (threadIdx.x == 0) losses[token] = logf(sum) + (top - target);
  const float share = 1 / sum;
  const float scale = weights.of(token);
#pragma unroll 2
  for (int column = threadIdx.x * N; column < count; column += step) {
    auto values = Vector<T, N>::load(x + column);
    for (int i = 0; i < N; ++i) {
      const float logit = logit_of<T, kCapped>(values[i], all.cap);
      const float miss = exponential<T>(logit - top) * share - (column + i == label ? 1.0F : 0.0F);
      values.set(i, miss * (kCapped ? scale * all.slope_at(logit) : scale));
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
  largest = share.capped(largest_in_row(largest));
  float sum = 0;
  for (int i = threadIdx.x; i < share.logits.cols; i += kThreads)
    sum += exponential<T>(share.capped(widen(x[i])) - largest);
  sum = sum_row(sum);
  const int32_t label = share.labels[share.token(blockIdx.x)] - share.first;
  if (threadIdx.x == 0)
    out[blockIdx.x] = {largest + logf(sum),
                       label >= 0 && label < share.logits.cols ? share.capped(widen(x[label])) : 0};
}

template <class T>
__global__ void split_cross_entropy_kernel(LogitShare share, const LogitSummary* summaries, int ranks,
                                           LossWeights weights, float* losses) {
  const LogitSummary whole = join_summaries(summaries + blockIdx.x, ranks, share.logits.rows);
  const int64_t token = share.token(blockIdx.x);
  const int32_t label = share.labels[token];
  const float scale = weights.of(token);
  if (threadIdx.x == 0) losses[token] = label < 0 ? 0 : whole.log_sum - whole.target;
  T* x = share.logits.row<T>(blockIdx.x);
  for (int i = threadIdx.x; i < share.logits.cols; i += kThreads) {
    const float target = i + share.first == label ? 1 : 0;
    const float logit = share.capped(widen(x[i]));
    x[i] = narrow<T>(label < 0 ? 0 : (exponential<T>(logit - whole.log_sum) - target) * scale * share.slope_at(logit));
  }
}

class CudaLossKernels final : public OnStream<LossKernels> {
 public:
  using OnStream::OnStream;

  void cross_entropy(const LogitShare& all, LossWeights weights, float* losses) override {
    const Matrix& logits = all.logits;
    with_vectors(logits.type, logits.cols % kWide == 0 && rows_aligned({logits}), [&]<class T, int N>() {
      // The more threads a row has, the fewer rows share the cache.
      const int threads = logits.cols >= 16384 ? 1024 : 256;
      const auto kernel = all.cap == 0 ? cross_entropy_kernel<T, N, false> : cross_entropy_kernel<T, N, true>;
      kernel<<<logits.rows, threads, 0, stream_>>>(all, weights, losses);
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
