#pragma once

// Half a warp takes a head of one token, and a lane eight of its elements.

#include "runtime/cuda/delta/convolution.cuh"

namespace spillway::delta {

constexpr int kNormThreads = 256;
constexpr int kNormLanes = 16;
constexpr int kHeadsAtOnce = 2;  // For each thread, so that enough loads are under way.
constexpr int kHeadsABlock = kHeadsAtOnce * kNormThreads / kNormLanes;

struct Eight {
  template <class T>
  __device__ static Eight from(uint4 packed) {
    const float2 a = unpack<T>(packed.x), b = unpack<T>(packed.y), c = unpack<T>(packed.z), d = unpack<T>(packed.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  template <class T>
  __device__ static Eight weights_of(const GatedNorm& norm) {
    return from<T>(reinterpret_cast<const uint4*>(norm.weight.data)[threadIdx.x % kNormLanes]);
  }

  template <class T>
  __device__ uint4 packed() const {
    return {mma::pack<T>(at[0], at[1]), mma::pack<T>(at[2], at[3]), mma::pack<T>(at[4], at[5]),
            mma::pack<T>(at[6], at[7])};
  }

  // Of the products, over the whole head.
  __device__ float mean(const Eight& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += at[i] * other.at[i];
    return sum_lanes<1, kNormLanes>(sum) / kHead;
  }

  float at[8];
};

// This thread's elements of one of its heads, counting a block's from `first`.
struct NormPlace {
  __device__ NormPlace(const GatedNorm& norm, uint32_t first, int which) {
    const uint32_t head = first + which * (kNormThreads / kNormLanes) + threadIdx.x / kNormLanes;
    const auto heads = static_cast<uint32_t>(norm.x.cols / kHead);
    token = head / heads;
    column = head % heads * kHead + threadIdx.x % kNormLanes * 8;
    real = token < norm.x.rows;
  }

  __device__ uint4* in(const Matrix& matrix) const {
    return reinterpret_cast<uint4*>(matrix.row<uint16_t>(token) + column);
  }
  __device__ uint4 load(const Matrix& matrix) const { return real ? *in(matrix) : uint4{}; }

  uint32_t token, column;
  bool real;
};

template <class T>
__global__ void __launch_bounds__(kNormThreads) gated_norm_kernel(const GatedNorm norm, const Matrix out) {
  const NormPlace places[kHeadsAtOnce] = {{norm, blockIdx.x * kHeadsABlock, 0}, {norm, blockIdx.x * kHeadsABlock, 1}};
  const uint4 inputs[kHeadsAtOnce] = {places[0].load(norm.x), places[1].load(norm.x)};
  const uint4 gates[kHeadsAtOnce] = {places[0].load(norm.gate), places[1].load(norm.gate)};
  const Eight weight = Eight::weights_of<T>(norm);
#pragma unroll
  for (int which = 0; which < kHeadsAtOnce; ++which) {
    Eight x = Eight::from<T>(inputs[which]);
    const Eight gate = Eight::from<T>(gates[which]);
    const float scale = rsqrtf(x.mean(x) + norm.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= scale * weight.at[i] * gate.at[i] * quick_sigmoid(gate.at[i]);
    if (places[which].real) *places[which].in(out) = x.packed<T>();
  }
}

constexpr int kNormSharedBytes = kNormThreads * sizeof(Eight);

// A block makes a row of the partial sums.
template <class T>
__global__ void __launch_bounds__(kNormThreads)
    gated_norm_gradient_kernel(const GatedNorm norm, const GatedNormGradients gradients) {
  const auto heads = static_cast<uint32_t>(norm.x.rows * (norm.x.cols / kHead));
  const Eight weight = Eight::weights_of<T>(norm);
  Eight of_weight{};
  for (uint32_t first = blockIdx.x * kHeadsABlock; first < heads; first += gridDim.x * kHeadsABlock) {
    const NormPlace places[kHeadsAtOnce] = {{norm, first, 0}, {norm, first, 1}};
    const uint4 inputs[kHeadsAtOnce] = {places[0].load(norm.x), places[1].load(norm.x)};
    const uint4 gates[kHeadsAtOnce] = {places[0].load(norm.gate), places[1].load(norm.gate)};
    const uint4 given[kHeadsAtOnce] = {places[0].load(gradients.of_output), places[1].load(gradients.of_output)};
#pragma unroll
    for (int which = 0; which < kHeadsAtOnce; ++which) {
      Eight x = Eight::from<T>(inputs[which]);
      Eight gate = Eight::from<T>(gates[which]);
      Eight gradient = Eight::from<T>(given[which]);
      const float inverse = rsqrtf(x.mean(x) + norm.epsilon);
      const float scale = places[which].real ? inverse : 0;  // An idle thread's is infinite where epsilon is 0.
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sigmoid = quick_sigmoid(gate.at[i]);
        const float silu = gate.at[i] * sigmoid;
        x.at[i] *= scale;
        of_weight.at[i] += gradient.at[i] * x.at[i] * silu;
        gate.at[i] = gradient.at[i] * x.at[i] * weight.at[i] * (sigmoid + silu * (1 - sigmoid));
        gradient.at[i] *= silu * weight.at[i];
      }
      const float along = gradient.mean(x);
#pragma unroll
      for (int i = 0; i < 8; ++i) gradient.at[i] = (gradient.at[i] - x.at[i] * along) * scale;
      if (!places[which].real) continue;
      *places[which].in(gradients.of_x) = gradient.packed<T>();
      *places[which].in(gradients.of_gate) = gate.packed<T>();
    }
  }
  in_shared<Eight>(mma::shared_memory())[threadIdx.x] = of_weight;
  __syncthreads();
  if (threadIdx.x >= kHead) return;
  float sum = 0;
  for (int i = threadIdx.x; i < 8 * kNormThreads; i += kHead) sum += in_shared<float>(mma::shared_memory())[i];
  gradients.partials.row<float>(blockIdx.x)[threadIdx.x] = sum;
}

}  // namespace spillway::delta
