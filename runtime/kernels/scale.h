#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

class ScaleKernels : public KernelFamily {
 public:
  static std::unique_ptr<ScaleKernels> on_cpu();
  static std::unique_ptr<ScaleKernels> on_cuda(const KernelContext& context);

  // out = factor * x. It may be x itself.
  virtual void scale(Matrix x, float factor, Matrix out) = 0;
};

}  // namespace spillway
