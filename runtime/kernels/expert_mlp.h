#pragma once

#include <algorithm>

#include "runtime/kernels/family.h"
#include "runtime/kernels/gating.h"
#include "runtime/kernels/workspace.h"

namespace spillway {

// The slots of a run of experts. All three arrays are in device memory, and cover every expert.
struct ExpertSlots {
  const int32_t* counts = nullptr;
  const int32_t* sources = nullptr;  // For each slot as they are sorted, its number in the tokens' order.
  const float* weights = nullptr;    // In the tokens' order.
  int top_k = 0;
  int first_expert = 0;
};

// Experts' products that gather the tokens' rows as they load them, and gate their results as they store them.
// `matrices` are those of the run, one below the other. `gate_up` and `gated` have a row for each sorted slot.
//
// Only Hopper has these, for bf16 and a gating that is_simple(). The CPU's need workspace.
class ExpertMlpKernels : public KernelFamily {
 public:
  static constexpr int64_t kGrain = 64;  // Of both widths.
  static constexpr int64_t kPartColumns = 256;

  static int64_t cpu_workspace(DType type, int64_t tokens, int64_t hidden, int64_t width) {
    return Workspace::bytes_for(type, tokens, hidden) + Workspace::bytes_for(type, std::max(tokens, hidden), 2 * width);
  }

  static std::unique_ptr<ExpertMlpKernels> on_cpu();
  static std::unique_ptr<ExpertMlpKernels> on_cuda(const KernelContext& context);

  // gate_up = x * matrices^T, and gated = each slot's weight times their gating. Either may be left out.
  virtual void widen_and_gate(const Gating& gating, Matrix x, const ExpertSlots& slots, Matrix matrices, Matrix gate_up,
                              Matrix gated, Workspace workspace) = 0;

  // Through the down projection and the gating, from the gradient of each token's sum. It replaces `gate_up` by its
  // gradient, and makes the optional `gated` again. `parts` is fp32, with a row for each kPartColumns of `gated`, and
  // its columns sum to the gradients of the slots' weights.
  virtual void gate_backward(const Gating& gating, Matrix out_gradient, const ExpertSlots& slots, Matrix matrices,
                             Matrix gate_up, Matrix gated, Matrix parts, Workspace workspace) = 0;

  // For each expert of the sink, its rows of `tokens`, transposed, times its rows of `sorted`; or the transpose of
  // that.
  virtual void weight_gradient(Matrix tokens, const ExpertSlots& slots, Matrix sorted, bool transposed,
                               const GradientSink& sink, Workspace workspace) = 0;
};

}  // namespace spillway
