#pragma once

#include <algorithm>
#include <span>

#include "runtime/kernels/family.h"
#include "runtime/kernels/gating.h"
#include "runtime/kernels/workspace.h"

namespace spillway {

// Forward it is x * weight^T + thin * thin_weight^T, and backward x * weight + thin * thin_weight. The second term,
// which is the adapters', may be left out.
struct FusedProduct {
  Matrix x;
  Matrix weight;
  Matrix thin;
  Matrix thin_weight;
};

// An adapter's B, and where it starts in a thin weight.
struct ThinPart {
  template <class T>
  SPILLWAY_INLINE float at(int64_t row, int64_t column) const {
    row -= first_row;
    column -= first_column;
    return row >= 0 && row < up.rows && column >= 0 && column < up.cols ? scale * widen(up.row<T>(row)[column]) : 0;
  }

  Matrix up;
  int64_t first_row = 0;
  int64_t first_column = 0;
  float scale = 1;
};

// Dense products that take their adapters' term along, and may gate as they store. Each saves passes over its result.
// The sums are rounded before an addend or the gating meets them.
//
// Only Hopper has these, for bf16. The CPU's need workspace to gate.
class FusedProductKernels : public KernelFamily {
 public:
  static constexpr int64_t kGrain = 64;  // Of a weight's two sizes, and of a gate's width.
  static constexpr int64_t kThinGrain = 8;
  static constexpr size_t kMostParts = 4;
  static constexpr int64_t kCpuTokens = 1024;  // At once.

  // `width` is that of the product.
  static int64_t cpu_workspace(DType type, int64_t tokens, int64_t width) {
    return Workspace::bytes_for(type, std::min(tokens, kCpuTokens), width);
  }

  static std::unique_ptr<FusedProductKernels> on_cpu();
  static std::unique_ptr<FusedProductKernels> on_cuda(const KernelContext& context);

  // Makes a thin weight of the scaled parts, with zeros around them.
  virtual void spread(std::span<const ThinPart> parts, Matrix out) = 0;

  // It takes an addend or a bias, or neither.
  virtual void forward(const FusedProduct& product, Matrix addend, Matrix bias, Matrix out) = 0;

  // For a gating that is_simple(). Either result may be left out.
  virtual void forward_and_gate(const FusedProduct& product, const Gating& gating, Matrix gate_up, Matrix gated,
                                Workspace workspace) = 0;

  // The optional addend may be `out` itself.
  virtual void backward(const FusedProduct& product, Matrix addend, Matrix out) = 0;

  // The product is the gradient of the gating's result. This replaces `gate_up` by its gradient, and makes the optional
  // `gated` again.
  virtual void backward_through_gating(const FusedProduct& product, const Gating& gating, Matrix gate_up, Matrix gated,
                                       Workspace workspace) = 0;
};

}  // namespace spillway
