#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

class SwigluKernels : public KernelFamily {
 public:
  static std::unique_ptr<SwigluKernels> on_cpu();
  static std::unique_ptr<SwigluKernels> on_cuda(const KernelContext& context);

  virtual void swiglu(Matrix gate_up, Matrix out) = 0;
  // The optional `out` gets swiglu's own bits. Each result may lie over the input of its shape.
  virtual void swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) = 0;
};

}  // namespace spillway
