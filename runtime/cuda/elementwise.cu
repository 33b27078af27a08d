#include <algorithm>

#include "runtime/cuda/kernels.h"
#include "runtime/cuda/vectors.cuh"

namespace spillway {
namespace {

// Row i of `to` is row rows[i] of `from`, or row i.
template <class From, class To, int N>
__global__ void copy_kernel(RowGrid grid, Matrix from, const int32_t* rows, Matrix to) {
  if (grid.outside()) return;
  const int64_t row = rows ? rows[grid.row()] : grid.row();
  const auto in = row < 0 ? Vector<From, N>{} : Vector<From, N>::load(from.row<From>(row) + grid.vector() * N);
  Vector<To, N> out;
  for (int i = 0; i < N; ++i) out.set(i, in[i]);
  out.store(to.row<To>(grid.row()) + grid.vector() * N);
}

void copy_rows(Matrix from, const int32_t* rows, Matrix to, cudaStream_t stream) {
  with_vectors(to.type, to.cols % kWide == 0 && rows_aligned({from, to}), [&]<class To, int N>() {
    const RowGrid grid(to.rows, to.cols, N);
    with_type(from.type, [&]<class From>(From) {
      copy_kernel<From, To, N><<<grid.blocks, grid.threads, 0, stream>>>(grid, from, rows, to);
    });
  });
  check_launch("copy");
}

template <class T, int N>
__global__ void add_kernel(RowGrid grid, Matrix a, Matrix b, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  auto sum = Vector<T, N>::load(a.row<T>(grid.row()) + column);
  const auto term = Vector<T, N>::load(b.row<T>(grid.row()) + column);
  for (int i = 0; i < N; ++i) sum.set(i, sum[i] + term[i]);
  sum.store(out.row<T>(grid.row()) + column);
}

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

struct Frequencies {
  float at[kMostRopePairs];
};

// A block a token: its angles are worked out once and serve all heads.
template <class T, int N>
__global__ void rotate_kernel(Matrix heads, const int32_t* positions, const __grid_constant__ Frequencies frequencies,
                              int pairs, float cosine_scale, float sine_scale) {
  __shared__ __align__(16) float cosines[kMostRopePairs];
  __shared__ __align__(16) float sines[kMostRopePairs];
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    float sine, cosine;
    sincosf(static_cast<float>(positions[blockIdx.x]) * frequencies.at[i], &sine, &cosine);
    cosines[i] = cosine * cosine_scale;
    sines[i] = sine * sine_scale;
  }
  __syncthreads();
  for (int pair = threadIdx.x * N; pair < heads.cols / 2; pair += blockDim.x * N) {
    const int within = pair % pairs;
    T* first = heads.row<T>(blockIdx.x) + 2 * (pair - within) + within;
    auto x = Vector<T, N>::load(first);
    auto y = Vector<T, N>::load(first + pairs);
    const auto cosine = Vector<float, N>::load(cosines + within);
    const auto sine = Vector<float, N>::load(sines + within);
    for (int i = 0; i < N; ++i) {
      const float old_x = x[i];
      x.set(i, old_x * cosine[i] - y[i] * sine[i]);
      y.set(i, y[i] * cosine[i] + old_x * sine[i]);
    }
    x.store(first);
    y.store(first + pairs);
  }
}

}  // namespace

void CudaKernels::copy(Matrix from, Matrix to) { copy_rows(from, nullptr, to, stream_); }

void CudaKernels::embed(const int32_t* ids, Matrix table, Matrix out) { copy_rows(table, ids, out, stream_); }

void CudaKernels::add(Matrix a, Matrix b, Matrix out) {
  with_vectors(out.type, out.cols % kWide == 0 && rows_aligned({a, b, out}), [&]<class T, int N>() {
    const RowGrid grid(out.rows, out.cols, N);
    add_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, a, b, out);
  });
  check_launch("add");
}

void CudaKernels::swiglu(Matrix gate_up, Matrix out) {
  with_vectors(out.type, out.cols % kWide == 0 && rows_aligned({gate_up, out}), [&]<class T, int N>() {
    const RowGrid grid(out.rows, out.cols, N);
    swiglu_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, gate_up, out);
  });
  check_launch("swiglu");
}

void CudaKernels::swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) {
  const bool wide = out_gradient.cols % kWide == 0 && rows_aligned({gate_up, out_gradient, gate_up_gradient, out});
  with_vectors(gate_up.type, wide, [&]<class T, int N>() {
    const RowGrid grid(out_gradient.rows, out_gradient.cols, N);
    swiglu_backward_kernel<T, N>
        <<<grid.blocks, grid.threads, 0, stream_>>>(grid, gate_up, out_gradient, gate_up_gradient, out);
  });
  check_launch("swiglu backward");
}

void CudaKernels::rotate(Matrix heads, const Rotation& rotation) {
  Frequencies frequencies{};
  std::copy(rotation.frequencies.begin(), rotation.frequencies.end(), frequencies.at);
  const int pairs = static_cast<int>(rotation.frequencies.size());
  with_vectors(heads.type, pairs % kWide == 0 && rows_aligned({heads}), [&]<class T, int N>() {
    rotate_kernel<T, N><<<heads.rows, 128, 0, stream_>>>(heads, rotation.positions, frequencies, pairs, rotation.scale,
                                                         rotation.inverse ? -rotation.scale : rotation.scale);
  });
  check_launch("rope");
}

}  // namespace spillway
