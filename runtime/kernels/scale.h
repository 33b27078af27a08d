#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// out = factor * scalar * x + addend. Each row has `runs` runs of `run` elements, which need not touch each other.
struct Scaling {
  Matrix x;
  Matrix out;
  Matrix addend;  // Optional. It lies like `out`, and may be `out`.
  float factor = 1;
  Matrix scalar;  // Optional: one element.
  int64_t run = x.cols;
  int64_t runs = 1;
  int64_t x_pitch = run;  // From one run to the next.
  int64_t out_pitch = run;
};

class ScaleKernels : public KernelFamily {
 public:
  static std::unique_ptr<ScaleKernels> on_cpu();
  static std::unique_ptr<ScaleKernels> on_cuda(const KernelContext& context);

  virtual void scale(const Scaling& scaling) = 0;
};

}  // namespace spillway
