#pragma once

#include <cmath>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"
#include "runtime/kernels/gating.h"

namespace spillway {

// One element's result, and its slopes along the two inputs.
struct Gated {
  float value;
  float by_gate;
  float by_up;
};

// For both backends, which differ in their sigmoid. The comparisons let a NaN through, as fminf would not.
template <class Sigmoid>
SPILLWAY_INLINE Gated gated(const Gating& gating, float gate, float up, const Sigmoid& sigmoid) {
  const bool gate_is_cut = gate > gating.limit;
  const bool up_is_cut = up > gating.limit || up < -gating.limit;
  const float x = gate_is_cut ? gating.limit : gate;
  const float factor = (up_is_cut ? (up > 0 ? gating.limit : -gating.limit) : up) + gating.up_offset;
  // Fused by hand, or the compiler would round the forward pass and the backward pass's remake differently.
  const float steepness = fmaf(gating.cubic * x, x, gating.linear);
  const float s = sigmoid(x * steepness);
  const float slope = s * (1 + x * (1 - s) * (3 * steepness - 2 * gating.linear));
  return {x * s * factor, gate_is_cut ? 0 : slope * factor, up_is_cut ? 0 : x * s};
}

class GluKernels : public KernelFamily {
 public:
  static std::unique_ptr<GluKernels> on_cpu();
  static std::unique_ptr<GluKernels> on_cuda(const KernelContext& context);

  virtual void glu(const Gating& gating, Matrix gate_up, Matrix out) = 0;
  // The optional `out` gets glu's own bits. Each result may lie over the input of its shape.
  virtual void glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient,
                            Matrix out) = 0;

  // x * sigmoid(gate). The gate is as wide as x, or one number a row.
  virtual void sigmoid_gate(Matrix x, Matrix gate, Matrix out) = 0;
  virtual void sigmoid_gate_backward(Matrix x, Matrix gate, Matrix out_gradient, Matrix x_gradient,
                                     Matrix gate_gradient) = 0;
};

}  // namespace spillway
