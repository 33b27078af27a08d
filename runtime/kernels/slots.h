#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"
#include "runtime/kernels/gating.h"

namespace spillway {

// Where each slot lies in a matrix that has a row a slot, sorted by expert.
struct Slots {
  const int32_t* places = nullptr;
  int top_k = 0;
  const float* weights = nullptr;    // Null is all 1.
  const int32_t* sources = nullptr;  // The inverse of `places`, for kernels that go by the sorted rows.
};

class SlotKernels : public KernelFamily {
 public:
  static std::unique_ptr<SlotKernels> on_cpu();
  static std::unique_ptr<SlotKernels> on_cuda(const KernelContext& context);

  // Copies each token's row to its slots. The weights are not used.
  virtual void dispatch(Matrix x, const Slots& slots, Matrix sorted) = 0;
  // The weighted sum of each token's slots, plus the optional addend.
  virtual void combine(Matrix sorted, const Slots& slots, Matrix addend, Matrix out) = 0;
  // Replaces `sorted` by its gradient. `weight_gradients` is optional.
  virtual void combine_backward(Matrix sorted, const Slots& slots, Matrix out_gradient, float* weight_gradients) = 0;

  // As GluKernels' two, where gate and up stand side by side and each slot's result is multiplied by its weight.
  virtual void weighted_glu(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out) = 0;
  // Replaces `gate_up` by its gradient. With `remake`, it replaces `out_gradient` by weighted_glu's own bits.
  virtual void weighted_glu_backward(const Gating& gating, Matrix gate_up, const Slots& slots, Matrix out_gradient,
                                     float* weight_gradients, bool remake) = 0;
};

}  // namespace spillway
