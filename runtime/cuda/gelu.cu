#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/gelu.h"

namespace spillway {
namespace {

template <class T, int N>
__global__ void gelu_kernel(RowGrid grid, Gelu kind, Matrix x, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  auto values = Vector<T, N>::load(x.row<T>(grid.row()) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) values.set(i, values[i] * gelu_gate(kind, values[i]).value);
  values.store(out.row<T>(grid.row()) + column);
}

template <class T, int N>
__global__ void gelu_backward_kernel(RowGrid grid, Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  auto values = Vector<T, N>::load(x.row<T>(grid.row()) + column);
  const auto gradient = Vector<T, N>::load(out_gradient.row<T>(grid.row()) + column);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const GeluGate gate = gelu_gate(kind, values[i]);
    values.set(i, gradient[i] * (gate.value + values[i] * gate.slope));
  }
  values.store(x_gradient.row<T>(grid.row()) + column);
}

class CudaGeluKernels final : public OnStream<GeluKernels> {
 public:
  using OnStream::OnStream;

  void gelu(Gelu kind, Matrix x, Matrix out) override {
    with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, out}), [&]<class T, int N>() {
      const RowGrid grid(x.rows, x.cols, N);
      gelu_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, kind, x, out);
    });
    check_launch("gelu");
  }

  void gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) override {
    with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, out_gradient, x_gradient}), [&]<class T, int N>() {
      const RowGrid grid(x.rows, x.cols, N);
      gelu_backward_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, kind, x, out_gradient, x_gradient);
    });
    check_launch("gelu backward");
  }
};

}  // namespace

std::unique_ptr<GeluKernels> GeluKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaGeluKernels>(context);
}

}  // namespace spillway
