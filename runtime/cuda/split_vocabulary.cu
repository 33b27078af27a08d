#include <cfloat>

#include "runtime/cuda/kernels.h"
#include "runtime/cuda/vectors.cuh"

namespace spillway {
namespace {

constexpr int kThreads = 512;

__global__ void localize_kernel(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < tokens) out[i] = ids[i] >= first && ids[i] - first < count ? ids[i] - first : -1;
}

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

}  // namespace

void CudaKernels::localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) {
  localize_kernel<<<ceil_div<int64_t>(tokens, kThreads), kThreads, 0, stream_>>>(ids, tokens, first, count, out);
  check_launch("localizing ids");
}

void CudaKernels::summarize_logits(const LogitShare& share, LogitSummary* out) {
  with_type(share.logits.type,
            [&]<class T>(T) { summarize_kernel<T><<<share.logits.rows, kThreads, 0, stream_>>>(share, out); });
  check_launch("summarizing logits");
}

void CudaKernels::split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks,
                                      LossWeights weights, float* losses) {
  with_type(share.logits.type, [&]<class T>(T) {
    split_cross_entropy_kernel<T>
        <<<share.logits.rows, kThreads, 0, stream_>>>(share, summaries, ranks, weights, losses);
  });
  check_launch("split cross-entropy");
}

}  // namespace spillway
