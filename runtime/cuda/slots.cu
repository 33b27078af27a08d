#include "runtime/cuda/on_stream.h"
#include "runtime/cuda/sigmoid.cuh"
#include "runtime/cuda/vectors.cuh"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/slots.h"

namespace spillway {
namespace {

template <class T, int N>
__global__ void dispatch_kernel(RowGrid grid, Matrix x, Slots slots, Matrix sorted) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  const auto values = Vector<T, N>::load(x.row<T>(grid.row()) + column);
  const int32_t* places = slots.places + grid.row() * slots.top_k;
  for (int choice = 0; choice < slots.top_k; ++choice) values.store(sorted.row<T>(places[choice]) + column);
}

template <class T, int N>
__global__ void combine_kernel(RowGrid grid, Matrix sorted, Slots slots, Matrix addend, Matrix out) {
  if (grid.outside()) return;
  const int64_t column = grid.vector() * N;
  const int64_t first = grid.row() * slots.top_k;
  float sums[N] = {};
#pragma unroll 4
  for (int choice = 0; choice < slots.top_k; ++choice) {
    const auto term = Vector<T, N>::load(sorted.row<T>(slots.places[first + choice]) + column);
    const float weight = slots.weights ? slots.weights[first + choice] : 1;
    for (int i = 0; i < N; ++i) sums[i] += weight * term[i];
  }
  Vector<T, N> result{};
  if (addend.data) result = Vector<T, N>::load(addend.row<T>(grid.row()) + column);
  for (int i = 0; i < N; ++i) result.set(i, sums[i] + result[i]);
  result.store(out.row<T>(grid.row()) + column);
}

constexpr int kSlotsABlock = 8;

// A warp a slot.
template <class T, int N>
__global__ void combine_backward_kernel(Matrix sorted, Slots slots, Matrix out_gradient, float* weight_gradients) {
  const int64_t slot = int64_t{blockIdx.x} * kSlotsABlock + threadIdx.y;
  if (slot >= out_gradient.rows * slots.top_k) return;
  const T* gradients = out_gradient.row<T>(slot / slots.top_k);
  T* row = sorted.row<T>(slots.places[slot]);
  const float weight = slots.weights ? slots.weights[slot] : 1;
  float along = 0;
  for (int column = threadIdx.x * N; column < sorted.cols; column += blockDim.x * N) {
    const auto gradient = Vector<T, N>::load(gradients + column);
    auto values = Vector<T, N>::load(row + column);
    for (int i = 0; i < N; ++i) {
      along += values[i] * gradient[i];
      values.set(i, weight * gradient[i]);
    }
    values.store(row + column);
  }
  along = sum_row(along);
  if (threadIdx.x == 0 && weight_gradients != nullptr) weight_gradients[slot] = along;
}

// A warp a slot. Backward, `values` holds the result's gradient.
template <class T, int N, bool kBackward>
__global__ void weighted_glu_kernel(Gating gating, Matrix gate_up, Slots slots, Matrix values, float* weight_gradients,
                                    bool writes_result) {
  const int64_t slot = int64_t{blockIdx.x} * kSlotsABlock + threadIdx.y;
  if (slot >= values.rows) return;
  T* in = gate_up.row<T>(slots.places[slot]);
  T* out = values.row<T>(slots.places[slot]);
  const float weight = slots.weights[slot];
  float along = 0;
#pragma unroll 2
  for (int column = threadIdx.x * N; column < values.cols; column += blockDim.x * N) {
    auto gate = Vector<T, N>::load(in + column);
    auto up = Vector<T, N>::load(in + values.cols + column);
    Vector<T, N> result{};
    if (kBackward) result = Vector<T, N>::load(out + column);
    for (int i = 0; i < N; ++i) {
      const Gated terms = gated(gating, gate[i], up[i], Sigmoid<T>{});
      along += result[i] * terms.value;
      gate.set(i, result[i] * weight * terms.by_gate);
      up.set(i, result[i] * weight * terms.by_up);
      result.set(i, terms.value * weight);
    }
    if (kBackward) gate.store(in + column);
    if (kBackward) up.store(in + values.cols + column);
    if (writes_result) result.store(out + column);
  }
  if (!kBackward) return;
  along = sum_row(along);
  if (threadIdx.x == 0) weight_gradients[slot] = along;
}

class CudaSlotKernels final : public OnStream<SlotKernels> {
 public:
  using OnStream::OnStream;

  void dispatch(Matrix x, const Slots& slots, Matrix sorted) override {
    with_vectors(x.type, x.cols % kWide == 0 && rows_aligned({x, sorted}), [&]<class T, int N>() {
      const RowGrid grid(x.rows, x.cols, N);
      dispatch_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, x, slots, sorted);
    });
    check_launch("dispatch");
  }

  void combine(Matrix sorted, const Slots& slots, Matrix addend, Matrix out) override {
    with_vectors(out.type, out.cols % kWide == 0 && rows_aligned({sorted, addend, out}), [&]<class T, int N>() {
      const RowGrid grid(out.rows, out.cols, N);
      combine_kernel<T, N><<<grid.blocks, grid.threads, 0, stream_>>>(grid, sorted, slots, addend, out);
    });
    check_launch("combine");
  }

  void combine_backward(Matrix sorted, const Slots& slots, Matrix out_gradient, float* weight_gradients) override {
    const auto blocks = ceil_div<int64_t>(out_gradient.rows * slots.top_k, kSlotsABlock);
    with_vectors(sorted.type, sorted.cols % kWide == 0 && rows_aligned({sorted, out_gradient}), [&]<class T, int N>() {
      combine_backward_kernel<T, N>
          <<<blocks, dim3(32, kSlotsABlock), 0, stream_>>>(sorted, slots, out_gradient, weight_gradients);
    });
    check_launch("combine backward");
  }

  void weighted_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out) override {
    launch_glu<false>(gating, gate_up, slots, out, nullptr, true);
  }

  void weighted_glu_backward(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out_gradient,
                             float* weight_gradients, bool remake) override {
    launch_glu<true>(gating, gate_up, slots, out_gradient, weight_gradients, remake);
  }

  template <bool kBackward>
  void launch_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix values, float* weight_gradients,
                  bool writes_result) {
    const auto blocks = ceil_div<int64_t>(values.rows, kSlotsABlock);
    with_vectors(values.type, values.cols % kWide == 0 && rows_aligned({gate_up, values}), [&]<class T, int N>() {
      weighted_glu_kernel<T, N, kBackward><<<blocks, dim3(32, kSlotsABlock), 0, stream_>>>(
          gating, gate_up, slots, values, weight_gradients, writes_result);
    });
    check_launch("weighted gating");
  }
};

}  // namespace

std::unique_ptr<SlotKernels> SlotKernels::on_cuda(const KernelContext& context) {
  return std::make_unique<CudaSlotKernels>(context);
}

}  // namespace spillway
