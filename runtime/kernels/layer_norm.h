#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"
#include "runtime/kernels/norm.h"

namespace spillway {

class LayerNormKernels : public KernelFamily {
 public:
  static std::unique_ptr<LayerNormKernels> on_cpu();
  static std::unique_ptr<LayerNormKernels> on_cuda(const KernelContext& context);

  // Over whole rows, which are centred first.
  virtual void layer_norm(const Norm& norm, Matrix bias, Matrix out) = 0;
  virtual void layer_norm_backward(const Norm& norm, const NormGradients& gradients) = 0;
};

}  // namespace spillway
