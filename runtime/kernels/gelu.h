#pragma once

#include <cmath>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

enum class Gelu : uint8_t { kErf, kTanh };

// GELU(x) = x * gate(x), for both backends.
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

class GeluKernels : public KernelFamily {
 public:
  static std::unique_ptr<GeluKernels> on_cpu();
  static std::unique_ptr<GeluKernels> on_cuda(const KernelContext& context);

  virtual void gelu(Gelu kind, Matrix x, Matrix out) = 0;
  virtual void gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) = 0;
};

}  // namespace spillway
