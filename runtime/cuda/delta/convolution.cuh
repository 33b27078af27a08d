#pragma once

// The convolution, SiLU and the lengths of queries and keys in one pass. A warp takes a head, a lane four of its
// channels, and they walk along a chunk with the last tokens in registers.

#include "runtime/cuda/delta/squares.cuh"

namespace spillway::delta {

constexpr int kConvolutionThreads = 128;
constexpr int kTaps = ChunkedDeltaKernels::kConvolutionWidth;

__device__ inline float quick_sigmoid(float x) { return __fdividef(1, 1 + mma::power_of_two(-1.44269504F * x)); }

struct Channels {
  static constexpr int kCount = kHead / 32;

  template <class T>
  __device__ static Channels from(uint2 packed) {
    const float2 low = unpack<T>(packed.x);
    const float2 high = unpack<T>(packed.y);
    return {{low.x, low.y, high.x, high.y}};
  }

  template <class T>
  __device__ uint2 packed() const {
    return {mma::pack<T>(at[0], at[1]), mma::pack<T>(at[2], at[3])};
  }

  // Over the whole head.
  __device__ float dot(const Channels& other) const {
    return sum_lanes<1, 32>(at[0] * other.at[0] + at[1] * other.at[1] + at[2] * other.at[2] + at[3] * other.at[3]);
  }

  float at[kCount];
};

template <class T>
struct Convolver {
  __device__ Convolver(const DeltaPiece& piece, int head)
      : column(head * kHead + Channels::kCount * lane()),
        normed(head < 2 * piece.shape.key_heads),
        length(head < piece.shape.key_heads ? rsqrtf(kHead) : 1) {
#pragma unroll
    for (int c = 0; c < Channels::kCount; ++c) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        weights[tap].at[c] = widen(piece.weights.convolution.row<T>(column + c)[tap]);
      }
    }
  }

  __device__ uint2* in(const Matrix& matrix, int token) const {
    return reinterpret_cast<uint2*>(matrix.row<T>(token) + column);
  }

  // Zeros for tokens from `end` on.
  template <int kCount>
  __device__ void load(uint2 (&to)[kCount], const Matrix& matrix, int first, int end) const {
    const uint2* from = in(matrix, first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = first + i < end ? from[i * (matrix.stride / Channels::kCount)] : uint2{};
  }

  __device__ void begin(const Matrix& qkv, DeltaChunk chunk) {
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) {
      window[tap] = Channels::from<T>(chunk.before > 0 ? *in(qkv, chunk.first + tap - kTaps) : uint2{});
    }
  }

  __device__ Channels next(uint2 token) {
    Channels sum{};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      window[tap] = tap + 1 < kTaps ? window[tap + 1] : Channels::from<T>(token);
#pragma unroll
      for (int c = 0; c < Channels::kCount; ++c) sum.at[c] += weights[tap].at[c] * window[tap].at[c];
    }
    return sum;
  }

  int column;
  bool normed;
  float length;
  Channels weights[kTaps], window[kTaps];
};

// Calls body(whether the head has queries or keys, as a type), so that the loop over tokens has no branch.
template <class Body>
__device__ void with_kind(bool normed, const Body& body) {
  if (normed) {
    body(std::true_type{});
  } else {
    body(std::false_type{});
  }
}

template <class T>
__global__ void __launch_bounds__(kConvolutionThreads, 6)
    delta_convolution_kernel(const __grid_constant__ DeltaPiece piece) {
  constexpr int kAtOnce = 8;
  const int head = blockIdx.x * (kConvolutionThreads / 32) + warp();
  if (head * kHead >= piece.qkv.cols) return;
  const DeltaChunk chunk = piece.cut.chunks[blockIdx.y];
  const int end = chunk.first + chunk.length;
  Convolver<T> convolver(piece, head);
  uint2 tokens[kAtOnce];
  convolver.load(tokens, piece.qkv, chunk.first, end);
  convolver.begin(piece.qkv, chunk);
  with_kind(convolver.normed, [&](auto normed) {
    for (int first = chunk.first; first < end; first += kAtOnce) {
      uint2 coming[kAtOnce];
      convolver.load(coming, piece.qkv, first + kAtOnce, end);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Channels y = convolver.next(tokens[i]);
        tokens[i] = coming[i];
        for (float& x : y.at) x *= quick_sigmoid(x);
        if (normed) {
          const float scale = convolver.length * rsqrtf(y.dot(y) + kDeltaLengthEpsilon);
          for (float& x : y.at) x *= scale;
        }
        if (first + i < end) *convolver.in(piece.mixed, first + i) = y.packed<T>();
      }
    }
  });
}

// The gradient before the SiLU, whose input was `x`.
template <bool kNormed>
__device__ Channels gradient_before_silu(const Channels& x, Channels gradient, float length) {
  Channels sigmoid;
  Channels y;
#pragma unroll
  for (int c = 0; c < Channels::kCount; ++c) {
    sigmoid.at[c] = quick_sigmoid(x.at[c]);
    y.at[c] = x.at[c] * sigmoid.at[c];
  }
  if constexpr (kNormed) {
    const float inverse = rsqrtf(y.dot(y) + kDeltaLengthEpsilon);
    const float projection = y.dot(gradient) * inverse * inverse;
#pragma unroll
    for (int c = 0; c < Channels::kCount; ++c)
      gradient.at[c] = (gradient.at[c] - y.at[c] * projection) * (inverse * length);
  }
#pragma unroll
  for (int c = 0; c < Channels::kCount; ++c) gradient.at[c] *= sigmoid.at[c] + y.at[c] * (1 - sigmoid.at[c]);
  return gradient;
}

// A warp takes the chunks of one row of the partial sums. It walks three tokens beyond each, which saw its last ones.
template <class T>
__global__ void __launch_bounds__(kConvolutionThreads, 4)
    delta_convolution_gradient_kernel(const __grid_constant__ DeltaPiece piece) {
  constexpr int kAtOnce = 4;
  const int head = blockIdx.x * (kConvolutionThreads / 32) + warp();
  if (head * kHead >= piece.qkv.cols) return;
  Convolver<T> convolver(piece, head);
  Channels of_weights[kTaps] = {};
  with_kind(convolver.normed, [&](auto normed) {
    for (int index = blockIdx.y; index < piece.cut.chunk_count; index += gridDim.y) {
      const DeltaChunk chunk = piece.cut.chunks[index];
      const int end = chunk.first + chunk.length;
      const int reach = end + min(int{chunk.after}, kTaps - 1);
      uint2 tokens[kAtOnce];
      uint2 gradients[kAtOnce];
      convolver.load(tokens, piece.qkv, chunk.first, reach);
      convolver.load(gradients, piece.mixed, chunk.first, reach);
      convolver.begin(piece.qkv, chunk);
      Channels of_window[kTaps] = {};
      for (int first = chunk.first; first < end + kTaps - 1; first += kAtOnce) {
        uint2 coming_tokens[kAtOnce];
        uint2 coming_gradients[kAtOnce];
        convolver.load(coming_tokens, piece.qkv, first + kAtOnce, reach);
        convolver.load(coming_gradients, piece.mixed, first + kAtOnce, reach);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const Channels gradient = gradient_before_silu<decltype(normed)::value>(
              convolver.next(tokens[i]), Channels::from<T>(gradients[i]), convolver.length);
          tokens[i] = coming_tokens[i];
          gradients[i] = coming_gradients[i];
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
            for (int c = 0; c < Channels::kCount; ++c) {
              const float so_far = tap + 1 < kTaps ? of_window[tap + 1].at[c] : 0;
              of_window[tap].at[c] = so_far + convolver.weights[tap].at[c] * gradient.at[c];
              if (first + i < end) of_weights[tap].at[c] += convolver.window[tap].at[c] * gradient.at[c];
            }
          }
          if (const int oldest = first + i + 1 - kTaps; oldest >= chunk.first && oldest < end) {
            *convolver.in(piece.qkv_gradient, oldest) = of_window[0].packed<T>();
          }
        }
      }
    }
  });
  auto* sums = reinterpret_cast<float4*>(piece.partials.convolution.row<float>(blockIdx.y)) + convolver.column;
#pragma unroll
  for (int c = 0; c < Channels::kCount; ++c) {
    const float4 sum = sums[c];
    sums[c] = {sum.x + of_weights[0].at[c], sum.y + of_weights[1].at[c], sum.z + of_weights[2].at[c],
               sum.w + of_weights[3].at[c]};
  }
}

}  // namespace spillway::delta
