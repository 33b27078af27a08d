#include <cfloat>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/softmax.h"

namespace spillway {
namespace {

template <class T>
__global__ void softmax_kernel(Matrix scores, CausalBand band, Matrix probabilities, SoftmaxSinks sinks) {
  const float* x = scores.row<float>(blockIdx.x);
  const auto begin = static_cast<int>(band.begin(blockIdx.x));
  const auto end = static_cast<int>(band.end(blockIdx.x));
  const float sink = sinks.scores.data != nullptr ? widen(sinks.score<T>(blockIdx.x)) : -INFINITY;
  float largest = fmaxf(sink, -FLT_MAX);
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) largest = fmaxf(largest, x[i]);
  largest = largest_in_row(largest);
  float sum = 0;
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) sum += exponential<T>(x[i] - largest);
  const float of_sink = exponential<T>(sink - largest);
  const float share = 1 / (sum_row(sum) + of_sink);
  if (sinks.shares.data != nullptr && threadIdx.x == 0) sinks.share(blockIdx.x) = of_sink * share;
  for (int i = threadIdx.x; i < scores.cols; i += blockDim.x) {
    probabilities.row<T>(blockIdx.x)[i] = narrow<T>(i >= begin && i < end ? exponential<T>(x[i] - largest) * share : 0);
  }
}

template <class T>
__global__ void softmax_backward_kernel(Matrix probability_gradient, Matrix probabilities, SoftmaxSinks sinks) {
  const float* gradient = probability_gradient.row<float>(blockIdx.x);
  T* p = probabilities.row<T>(blockIdx.x);
  float weighted = 0;
  const bool has_sink = sinks.scores.data != nullptr && threadIdx.x == 0;
  float total = has_sink ? sinks.share(blockIdx.x) : 0;
  for (int i = threadIdx.x; i < probabilities.cols; i += blockDim.x) {
    weighted += widen(p[i]) * gradient[i];
    total += widen(p[i]);
  }
  const float mean = sum_row(weighted) / sum_row(total);
  if (has_sink) sinks.share(blockIdx.x) *= -mean;
  for (int i = threadIdx.x; i < probabilities.cols; i += blockDim.x)
    p[i] = narrow<T>(widen(p[i]) * (gradient[i] - mean));
}

constexpr int kSoftmaxThreads = 128;

class CudaSoftmaxKernels final : public OnStream<SoftmaxKernels> {
 public:
  using OnStream::OnStream;

  void softmax(Matrix scores, const CausalBand& band, Matrix probabilities, const SoftmaxSinks& sinks) override {
    with_type(probabilities.type, [&]<class T>(T) {
      softmax_kernel<T><<<scores.rows, kSoftmaxThreads, 0, stream_>>>(scores, band, probabilities, sinks);
    });
    check_launch("softmax");
  }

  void softmax_backward(Matrix probability_gradient, Matrix probabilities, const SoftmaxSinks& sinks) override {
    with_type(probabilities.type, [&]<class T>(T) {
      softmax_backward_kernel<T>
          <<<probabilities.rows, kSoftmaxThreads, 0, stream_>>>(probability_gradient, probabilities, sinks);
    });
    check_launch("softmax backward");
  }
};

}  // namespace

std::unique_ptr<SoftmaxKernels> SoftmaxKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaSoftmaxKernels>(context);
}

}  // namespace spillway
