#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// An RMS norm over each run of weight.cols columns of x: the whole row, or each head. Its gain is
// scale * (offset + weight).
struct Norm {
  Matrix x;
  Matrix weight;  // Without data it stands for zeros.
  float epsilon = 0;
  float offset = 0;
  float scale = 1;
  int64_t pitch = weight.cols;  // From one run of x to the next. The result's runs touch.

  // Where other ranks hold more of each run: its whole width, and NormKernels::sum_runs added up over the ranks.
  int64_t whole_width = weight.cols;
  const float* sums = nullptr;

  // If given, each run's result is then rotated. A row is what RopeKernels::tabulate gives for that row of x.
  // Such a norm has a weight, runs of at most kMostTurned, and no addend in either pass.
  Matrix turns;
  static constexpr int64_t kMostTurned = 2048;

  int64_t runs_a_row() const { return ceil_div(x.cols, pitch); }
};

struct NormGradients {
  Matrix of_output;
  Matrix addend;  // Optional; added to `of_input`, which it may be. These two lie like x.
  Matrix of_input;
  Matrix partials;  // fp32. Row i gets the weight's gradient summed over runs i, i + rows, i + 2 * rows and so on.
};

class NormKernels : public KernelFamily {
 public:
  static std::unique_ptr<NormKernels> on_cpu();
  static std::unique_ptr<NormKernels> on_cuda(const KernelContext& context);

  virtual void rms_norm(const Norm& norm, Matrix out, Matrix addend) = 0;  // The addend is optional.
  virtual void rms_norm_backward(const Norm& norm, const NormGradients& gradients) = 0;
  // Two numbers for each run: the sums of x * x, and of x * gain * of_output if that is given.
  virtual void sum_runs(const Norm& norm, Matrix of_output, float* sums) = 0;
};

}  // namespace spillway
