#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/sigmoid.cuh"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/glu.h"

namespace spillway {
namespace {

// The inputs of N results: two vectors, which are the halves' or follow each other.
template <class T, int N, bool kInterleaved>
struct Pairs {
  __device__ Pairs(const Matrix& gate_up, const RowGrid& grid)
      : column(int64_t{grid.vector()} * N * (kInterleaved ? 2 : 1)), apart(kInterleaved ? N : gate_up.cols / 2) {
    for (int v = 0; v < 2; ++v) vectors[v] = Vector<T, N>::load(gate_up.row<T>(grid.row()) + column + v * apart);
  }

  __device__ void store(T* row) const {
    for (int v = 0; v < 2; ++v) vectors[v].store(row + column + v * apart);
  }

  // Side 0 is the gate.
  __device__ T& at(int i, int side) {
    return kInterleaved ? vectors[(2 * i + side) / N].at[(2 * i + side) % N] : vectors[side].at[i];
  }

  __device__ Gated result(const Gating& gating, int i) {
    return gated(gating, widen(at(i, 0)), widen(at(i, 1)), Sigmoid<T>{});
  }

  int64_t column, apart;
  Vector<T, N> vectors[2];
};

template <class T, int N, bool kInterleaved>
__global__ void glu_kernel(RowGrid grid, Gating gating, Matrix gate_up, Matrix out) {
  if (grid.outside()) return;
  Pairs<T, N, kInterleaved> pairs(gate_up, grid);
  Vector<T, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.set(i, pairs.result(gating, i).value);
  values.store(out.row<T>(grid.row()) + grid.vector() * N);
}

template <class T, int N, bool kInterleaved>
__global__ void glu_backward_kernel(RowGrid grid, Gating gating, Matrix gate_up, Matrix out_gradient,
                                    Matrix gate_up_gradient, Matrix out) {
  if (grid.outside()) return;
  Pairs<T, N, kInterleaved> pairs(gate_up, grid);
  auto values = Vector<T, N>::load(out_gradient.row<T>(grid.row()) + grid.vector() * N);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Gated result = pairs.result(gating, i);
    pairs.at(i, 0) = narrow<T>(values[i] * result.by_gate);
    pairs.at(i, 1) = narrow<T>(values[i] * result.by_up);
    values.set(i, result.value);
  }
  pairs.store(gate_up_gradient.row<T>(grid.row()));
  if (out.data) values.store(out.row<T>(grid.row()) + grid.vector() * N);
}

constexpr int kRowsABlock = 8;

// A warp a row. Without `out_gradient` it is the forward pass.
template <class T, int N>
__global__ void sigmoid_gate_kernel(Matrix x, Matrix gate, Matrix out_gradient, Matrix out, Matrix gate_gradient) {
  const int64_t row = int64_t{blockIdx.x} * kRowsABlock + threadIdx.y;
  if (row >= x.rows) return;
  const bool one_gate = gate.cols == 1;
  const bool backward = out_gradient.data != nullptr;
  const float of_row = Sigmoid<T>{}(widen(*gate.row<T>(row)));
  float along = 0;
#pragma unroll 2
  for (int column = threadIdx.x * N; column < x.cols; column += blockDim.x * N) {
    const auto values = Vector<T, N>::load(x.row<T>(row) + column);
    auto terms = backward ? Vector<T, N>::load(out_gradient.row<T>(row) + column) : values;
    auto gates = one_gate ? values : Vector<T, N>::load(gate.row<T>(row) + column);
    for (int i = 0; i < N; ++i) {
      const float s = one_gate ? of_row : Sigmoid<T>{}(gates[i]);
      const float slope = terms[i] * values[i] * s * (1 - s);
      along += slope;
      gates.set(i, slope);
      terms.set(i, terms[i] * s);
    }
    terms.store(out.row<T>(row) + column);
    if (backward && !one_gate) gates.store(gate_gradient.row<T>(row) + column);
  }
  along = sum_row(along);
  if (backward && one_gate && threadIdx.x == 0) *gate_gradient.row<T>(row) = narrow<T>(along);
}

class CudaGluKernels final : public OnStream<GluKernels> {
 public:
  using OnStream::OnStream;

  void glu(const Gating& gating, Matrix gate_up, Matrix out) override {
    with_vectors(out.type, out.cols % kWide == 0 && rows_aligned({gate_up, out}), [&]<class T, int N>() {
      const RowGrid grid(out.rows, out.cols, N);
      const auto kernel = gating.interleaved ? glu_kernel<T, N, true> : glu_kernel<T, N, false>;
      kernel<<<grid.blocks, grid.threads, 0, stream_>>>(grid, gating, gate_up, out);
    });
    check_launch("gating");
  }

  void glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient,
                    Matrix out) override {
    const bool wide = out_gradient.cols % kWide == 0 && rows_aligned({gate_up, out_gradient, gate_up_gradient, out});
    with_vectors(gate_up.type, wide, [&]<class T, int N>() {
      const RowGrid grid(out_gradient.rows, out_gradient.cols, N);
      const auto kernel = gating.interleaved ? glu_backward_kernel<T, N, true> : glu_backward_kernel<T, N, false>;
      kernel<<<grid.blocks, grid.threads, 0, stream_>>>(grid, gating, gate_up, out_gradient, gate_up_gradient, out);
    });
    check_launch("gating backward");
  }

  void sigmoid_gate(Matrix x, Matrix gate, Matrix out) override { sigmoid_gate_backward(x, gate, {}, out, {}); }

  void sigmoid_gate_backward(Matrix x, Matrix gate, Matrix out_gradient, Matrix x_gradient,
                             Matrix gate_gradient) override {
    const bool wide = x.cols % kWide == 0 && rows_aligned({x, out_gradient, x_gradient}) &&
                      (gate.cols == 1 || rows_aligned({gate, gate_gradient}));
    with_vectors(x.type, wide, [&]<class T, int N>() {
      sigmoid_gate_kernel<T, N><<<ceil_div<int64_t>(x.rows, kRowsABlock), dim3(32, kRowsABlock), 0, stream_>>>(
          x, gate, out_gradient, x_gradient, gate_gradient);
    });
    check_launch("sigmoid gate");
  }
};

}  // namespace

std::unique_ptr<GluKernels> GluKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaGluKernels>(context);
}

}  // namespace spillway
