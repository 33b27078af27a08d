#include <cfloat>

#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/softmax.h"

namespace spillway {
namespace {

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

class CudaSoftmaxKernels final : public OnStream<SoftmaxKernels> {
 public:
  using OnStream::OnStream;

  void softmax(Matrix scores, const CausalBand& band, Matrix probabilities) override {
    with_type(probabilities.type, [&]<class T>(T) {
      softmax_kernel<T><<<scores.rows, kSoftmaxThreads, 0, stream_>>>(scores, band, probabilities);
    });
    check_launch("softmax");
  }

  void softmax_backward(Matrix probability_gradient, Matrix probabilities) override {
    with_type(probabilities.type, [&]<class T>(T) {
      softmax_backward_kernel<T>
          <<<probabilities.rows, kSoftmaxThreads, 0, stream_>>>(probability_gradient, probabilities);
    });
    check_launch("softmax backward");
  }
};

}  // namespace

std::unique_ptr<SoftmaxKernels> SoftmaxKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaSoftmaxKernels>(context);
}

}  // namespace spillway
