#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/layer_norm.h"

// A warp serves a row, and finds it in the cache after the first pass.

namespace spillway {
namespace {

constexpr int kLanes = 32;
constexpr int kWarps = 4;

// What gives a row mean 0 and variance 1.
struct Standardiser {
  float mean;
  float scale;

  __device__ float operator()(float x) const { return (x - mean) * scale; }
};

template <class T, int N>
__device__ Standardiser standardiser(const T* x, int width, float epsilon) {
  float sum = 0;
  for (int column = threadIdx.x * N; column < width; column += kLanes * N) {
    const auto values = Vector<T, N>::load(x + column);
    for (int i = 0; i < N; ++i) sum += values[i];
  }
  const float mean = sum_row(sum) / static_cast<float>(width);
  float squares = 0;
  for (int column = threadIdx.x * N; column < width; column += kLanes * N) {
    const auto values = Vector<T, N>::load(x + column);
    for (int i = 0; i < N; ++i) squares += (values[i] - mean) * (values[i] - mean);
  }
  return {mean, 1 / sqrtf(sum_row(squares) / static_cast<float>(width) + epsilon)};
}

template <class T, int N>
__global__ void layer_norm_kernel(Norm norm, Matrix bias, Matrix out) {
  using Values = Vector<T, N>;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (row >= out.rows) return;
  const int width = static_cast<int>(out.cols);
  const Standardiser standard = standardiser<T, N>(norm.x.row<T>(row), width, norm.epsilon);
  for (int column = threadIdx.x * N; column < width; column += kLanes * N) {
    auto x = Values::load(norm.x.row<T>(row) + column);
    const auto weight = Values::load(norm.weight.row<T>(0) + column);
    const auto shift = Values::load(bias.row<T>(0) + column);
    for (int i = 0; i < N; ++i) x.set(i, standard(x[i]) * weight[i] + shift[i]);
    x.store(out.row<T>(row) + column);
  }
}

// Each warp owns a row of the partials, and each thread its own columns of that.
template <class T, int N>
__global__ void layer_norm_backward_kernel(Norm norm, NormGradients gradients) {
  using Values = Vector<T, N>;
  const int64_t first = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (first >= gradients.partials.rows) return;
  const int width = static_cast<int>(norm.x.cols);
  const T* weights = norm.weight.row<T>(0);
  float* partial = gradients.partials.row<float>(first);
  for (int column = threadIdx.x * N; column < width; column += kLanes * N) Vector<float, N>{}.store(partial + column);

  for (int64_t row = first; row < norm.x.rows; row += gradients.partials.rows) {
    const T* inputs = norm.x.row<T>(row);
    const T* of_outputs = gradients.of_output.row<T>(row);
    const Standardiser standard = standardiser<T, N>(inputs, width, norm.epsilon);
    float sum = 0;
    float along = 0;
    for (int column = threadIdx.x * N; column < width; column += kLanes * N) {
      const auto x = Values::load(inputs + column);
      const auto dy = Values::load(of_outputs + column);
      const auto weight = Values::load(weights + column);
      for (int i = 0; i < N; ++i) {
        sum += dy[i] * weight[i];
        along += dy[i] * weight[i] * standard(x[i]);
      }
    }
    const float mean = sum_row(sum) / static_cast<float>(width);
    const float projection = sum_row(along) / static_cast<float>(width);
    for (int column = threadIdx.x * N; column < width; column += kLanes * N) {
      const auto x = Values::load(inputs + column);
      const auto dy = Values::load(of_outputs + column);
      const auto weight = Values::load(weights + column);
      auto of_weight = Vector<float, N>::load(partial + column);
      Values dx{};
      if (gradients.addend.data) dx = Values::load(gradients.addend.row<T>(row) + column);
      for (int i = 0; i < N; ++i) {
        of_weight.set(i, of_weight[i] + dy[i] * standard(x[i]));
        dx.set(i, dx[i] + (dy[i] * weight[i] - mean - standard(x[i]) * projection) * standard.scale);
      }
      of_weight.store(partial + column);
      dx.store(gradients.of_input.row<T>(row) + column);
    }
  }
}

class CudaLayerNormKernels final : public OnStream<LayerNormKernels> {
 public:
  using OnStream::OnStream;

  void layer_norm(const Norm& norm, Matrix bias, Matrix out) override {
    const bool wide = out.cols % kWide == 0 && rows_aligned({norm.x, norm.weight, bias, out});
    with_vectors(out.type, wide, [&]<class T, int N>() {
      layer_norm_kernel<T, N>
          <<<ceil_div<int64_t>(out.rows, kWarps), dim3(kLanes, kWarps), 0, stream_>>>(norm, bias, out);
    });
    check_launch("layer norm");
  }

  void layer_norm_backward(const Norm& norm, const NormGradients& gradients) override {
    const bool wide =
        norm.x.cols % kWide == 0 && rows_aligned({norm.x, norm.weight, gradients.of_output, gradients.addend,
                                                  gradients.of_input, gradients.partials});
    const auto blocks = ceil_div<int64_t>(gradients.partials.rows, kWarps);
    with_vectors(norm.x.type, wide, [&]<class T, int N>() {
      layer_norm_backward_kernel<T, N><<<blocks, dim3(kLanes, kWarps), 0, stream_>>>(norm, gradients);
    });
    check_launch("layer norm backward");
  }
};

}  // namespace

std::unique_ptr<LayerNormKernels> LayerNormKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaLayerNormKernels>(context);
}

}  // namespace spillway
