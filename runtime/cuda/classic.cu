#include "runtime/cuda/kernels.h"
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

template <class T, int N>
__global__ void dropout_kernel(RowGrid grid, Matrix x, Dropout dropout, Matrix addend, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  const auto values = Vector<T, N>::load(x.row<T>(grid.row()) + column);
  Vector<T, N> result{};
  if (addend.data) result = Vector<T, N>::load(addend.row<T>(grid.row()) + column);
  const RandomKey key = dropout.row_key(grid.row());
  for (int i = 0; i < N; ++i) result.set(i, values[i] * dropout.factor(key, column + i) + result[i]);
  result.store(out.row<T>(grid.row()) + column);
}

template <class T, class G>
__global__ void sum_by_position_kernel(RowGrid grid, Matrix x, RowStarts rows, GradientSink sink) {
  if (grid.outside()) return;
  const int64_t position = grid.row();
  float sum = 0;
  for (int64_t row = 0; row < rows.rows; ++row) {
    const int64_t token = rows.starts[row] + position;
    if (token < rows.starts[row + 1]) sum += widen(x.row<T>(token)[grid.vector()]);
  }
  G& out = sink.values.row<G>(position)[grid.vector()];
  const auto counter = static_cast<uint32_t>(position * x.cols + grid.vector());
  out = sink.accumulate ? narrow_randomly<G>(widen(out) + sum, sink.key.bits(counter)) : narrow<G>(sum);
}

}  // namespace

void CudaKernels::gelu(Gelu kind, Matrix x, Matrix out) {
  with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, out}), [&]<class T, int N>() {
    const RowGrid grid(x.rows, x.cols, N);
    gelu_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, kind, x, out);
  });
  check_launch("gelu");
}

void CudaKernels::gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) {
  with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, out_gradient, x_gradient}), [&]<class T, int N>() {
    const RowGrid grid(x.rows, x.cols, N);
    gelu_backward_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, kind, x, out_gradient, x_gradient);
  });
  check_launch("gelu backward");
}

void CudaKernels::dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) {
  with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, addend, out}), [&]<class T, int N>() {
    const RowGrid grid(x.rows, x.cols, N);
    dropout_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, dropout, addend, out);
  });
  check_launch("dropout");
}

void CudaKernels::sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) {
  const RowGrid grid(sink.values.rows, x.cols, 1);
  with_type(x.type, [&]<class T>(T) {
    with_type(sink.values.type, [&]<class G>(G) {
      sum_by_position_kernel<T, G><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, rows, sink);
    });
  });
  check_launch("sum by position");
}

}  // namespace spillway
