#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/swiglu.h"

namespace spillway {
namespace {

template <class T>
__device__ float sigmoid(float x) {
  const float denominator = 1 + exponential<T>(-x);
  return sizeof(T) == 4 ? 1 / denominator : __fdividef(1, denominator);
}

template <class T, int N>
__global__ void swiglu_kernel(RowGrid grid, Matrix gate_up, Matrix out) {
  if (grid.outside()) return;
  const T* in = gate_up.row<T>(grid.row()) + grid.vector() * N;
  auto gate = Vector<T, N>::load(in);
  const auto up = Vector<T, N>::load(in + out.cols);
  for (int i = 0; i < N; ++i) gate.set(i, gate[i] * sigmoid<T>(gate[i]) * up[i]);
  gate.store(out.row<T>(grid.row()) + grid.vector() * N);
}

template <class T, int N>
__global__ void swiglu_backward_kernel(RowGrid grid, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient,
                                       Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  auto gate = Vector<T, N>::load(gate_up.row<T>(grid.row()) + column);
  auto up = Vector<T, N>::load(gate_up.row<T>(grid.row()) + column + out_gradient.cols);
  const auto gradient = Vector<T, N>::load(out_gradient.row<T>(grid.row()) + column);
  Vector<T, N> gated;
  for (int i = 0; i < N; ++i) {
    const float x = gate[i];
    const float s = sigmoid<T>(x);
    gated.set(i, x * s * up[i]);
    gate.set(i, gradient[i] * up[i] * s * (1 + x * (1 - s)));
    up.set(i, gradient[i] * x * s);
  }
  gate.store(gate_up_gradient.row<T>(grid.row()) + column);
  up.store(gate_up_gradient.row<T>(grid.row()) + column + out_gradient.cols);
  if (out.data) gated.store(out.row<T>(grid.row()) + column);
}

class CudaSwigluKernels final : public OnStream<SwigluKernels> {
 public:
  using OnStream::OnStream;

  void swiglu(Matrix gate_up, Matrix out) override {
    with_vectors(out.type, out.cols % kWide == 0 && rows_aligned({gate_up, out}), [&]<class T, int N>() {
      const RowGrid grid(out.rows, out.cols, N);
      swiglu_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, gate_up, out);
    });
    check_launch("swiglu");
  }

  void swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) override {
    const bool wide = out_gradient.cols % kWide == 0 && rows_aligned({gate_up, out_gradient, gate_up_gradient, out});
    with_vectors(gate_up.type, wide, [&]<class T, int N>() {
      const RowGrid grid(out_gradient.rows, out_gradient.cols, N);
      swiglu_backward_kernel<T, N>
          <<<grid.blocks, grid.threads, 0, stream_>>>(grid, gate_up, out_gradient, gate_up_gradient, out);
    });
    check_launch("swiglu backward");
  }
};

}  // namespace

std::unique_ptr<SwigluKernels> SwigluKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaSwigluKernels>(context);
}

}  // namespace spillway
