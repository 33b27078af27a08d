#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// An RMS norm over each run of weight.cols columns of x: the whole row, or each head.
struct Norm {
  Matrix x;
  Matrix weight;
  float epsilon = 0;
};

struct NormGradients {
  Matrix of_output;
  Matrix addend;  // Optional; added to `of_input`.
  Matrix of_input;
  Matrix partials;  // fp32. Row i gets the weight's gradient summed over runs i, i + rows, i + 2 * rows and so on.
};

class NormKernels : public KernelFamily {
 public:
  static std::unique_ptr<NormKernels> on_cpu();
  static std::unique_ptr<NormKernels> on_cuda(const KernelContext& context);

  virtual void rms_norm(const Norm& norm, Matrix out) = 0;
  virtual void rms_norm_backward(const Norm& norm, const NormGradients& gradients) = 0;
};

}  // namespace spillway
