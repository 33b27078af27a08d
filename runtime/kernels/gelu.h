#pragma once

// GELU(x) = x * gate(x), for both backends.

#include <cmath>

#include "runtime/kernels/kernels.h"

namespace spillway {

struct GeluGate {
  float value;
  float slope;
};

SPILLWAY_INLINE GeluGate gelu_gate(Gelu kind, float x) {
  constexpr float kRootOfHalf = 0.70710678F;
  constexpr float kRootOfTwoOverPi = 0.79788456F;
  constexpr float kCubic = 0.044715F;
  if (kind == Gelu::kErf) return {0.5F * erfcf(-x * kRootOfHalf), 0.5F * kRootOfTwoOverPi * expf(-0.5F * x * x)};
  // (1 + tanh(y)) / 2 is the sigmoid of 2y, which does not cancel for negative y.
  const float gate = 1 / (1 + expf(-2 * kRootOfTwoOverPi * x * (1 + kCubic * x * x)));
  return {gate, gate * (1 - gate) * 2 * kRootOfTwoOverPi * (1 + 3 * kCubic * x * x)};
}

}  // namespace spillway
