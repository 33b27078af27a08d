#pragma once

// One element's update. The CPU and the GPU share this code: fused multiply-adds only where they are written, IEEE
// division and square root, and counter-based rounding, so both give the same bits.

#include <cmath>

#include "chunks/state/state_codec.h"

namespace spillway {

struct UpdateCoefficients {
  float gradient_factor = 1;  // Clips, and undoes the loss scale.
  float step_size = 0;        // The learning rate; for AdamW, over the first bias correction.
  float decay = 0;            // For AdamW, times the learning rate.
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float root_correction = 1;  // One over the square root of the second bias correction.
  float epsilon = 0;
};

// A run of one parameter. It starts at a block, and its buffers are padded to the end of its last block.
struct UpdateSpan {
  StateFormat format;
  std::byte* weights = nullptr;
  const std::byte* gradients = nullptr;
  std::byte* extra = nullptr;
  MomentPlane first_moments;
  MomentPlane second_moments;
  int64_t count = 0;
  uint32_t first_index = 0;  // In the parameter, modulo 2^32. It numbers the random words.
  RandomKey weight_key;
  RandomKey moment_key;
};

// Keeps nvcc from fusing a product into a later sum. Host code is compiled with contraction off.
SPILLWAY_INLINE float times(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// A moment that gets no gradient decays into the subnormals, where CPUs are a hundred times slower, and would stay.
SPILLWAY_INLINE float flushed(float moment) { return fabsf(moment) < 0x1p-120F ? 0.0F : moment; }

SPILLWAY_INLINE float adamw_step(const UpdateCoefficients& c, float weight, float gradient, float& first,
                                 float& second) {
  const float g = times(gradient, c.gradient_factor);
  first = flushed(fmaf(g - first, c.one_minus_beta1, first));
  second = flushed(fmaf(times(g, c.one_minus_beta2), g, times(second, c.beta2)));
  const float direction = first / fmaf(sqrtf(second), c.root_correction, c.epsilon);
  return fmaf(-c.step_size, direction, fmaf(-c.decay, weight, weight));
}

SPILLWAY_INLINE float sgd_step(const UpdateCoefficients& c, float weight, float gradient) {
  return fmaf(-c.step_size, fmaf(c.decay, weight, times(gradient, c.gradient_factor)), weight);
}

}  // namespace spillway
