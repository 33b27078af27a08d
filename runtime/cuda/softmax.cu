#include <cfloat>

#include "runtime/cuda/kernels.h"
#include "runtime/cuda/vectors.cuh"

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

template <class T>
__global__ void softmax_kernel(Matrix scores, CausalBand band, Matrix probabilities) {
  const float* x = scores.row<float>(blockIdx.x);
  const auto begin = static_cast<int>(band.begin(blockIdx.x));
  const auto end = static_cast<int>(band.end(blockIdx.x));
  float largest = -FLT_MAX;
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) largest = fmaxf(largest, x[i]);
  largest = largest_in_row(largest);
  float sum = 0;
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) sum += exponential<T>(x[i] - largest);
  const float share = 1 / sum_row(sum);
  for (int i = threadIdx.x; i < scores.cols; i += blockDim.x) {
    probabilities.row<T>(blockIdx.x)[i] = narrow<T>(i >= begin && i < end ? exponential<T>(x[i] - largest) * share : 0);
  }
}

template <class T>
__global__ void softmax_backward_kernel(Matrix probability_gradient, Matrix probabilities) {
  const float* gradient = probability_gradient.row<float>(blockIdx.x);
  T* p = probabilities.row<T>(blockIdx.x);
  float weighted = 0;
  float total = 0;
  for (int i = threadIdx.x; i < probabilities.cols; i += blockDim.x) {
    weighted += widen(p[i]) * gradient[i];
    total += widen(p[i]);
  }
  const float mean = sum_row(weighted) / sum_row(total);
  for (int i = threadIdx.x; i < probabilities.cols; i += blockDim.x)
    p[i] = narrow<T>(widen(p[i]) * (gradient[i] - mean));
}

constexpr int kSoftmaxThreads = 128;

}  // namespace

void CudaKernels::cross_entropy(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) {
  with_vectors(logits.type, logits.cols % kWide == 0 && rows_aligned({logits}), [&]<class T, int N>() {
    // The more threads a row has, the fewer rows share the cache.
    const int threads = logits.cols >= 16384 ? 1024 : 256;
    cross_entropy_kernel<T, N><<<logits.rows, threads, 0, stream_>>>(logits, labels, weights, losses);
  });
  check_launch("cross-entropy");
}

void CudaKernels::softmax(Matrix scores, const CausalBand& band, Matrix probabilities) {
  with_type(probabilities.type, [&]<class T>(T) {
    softmax_kernel<T><<<scores.rows, kSoftmaxThreads, 0, stream_>>>(scores, band, probabilities);
  });
  check_launch("softmax");
}

void CudaKernels::softmax_backward(Matrix probability_gradient, Matrix probabilities) {
  with_type(probabilities.type, [&]<class T>(T) {
    softmax_backward_kernel<T>
        <<<probabilities.rows, kSoftmaxThreads, 0, stream_>>>(probability_gradient, probabilities);
  });
  check_launch("softmax backward");
}

}  // namespace spillway
