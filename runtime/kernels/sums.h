#pragma once

#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

class SumKernels : public KernelFamily {
 public:
  static std::unique_ptr<SumKernels> on_cpu();
  static std::unique_ptr<SumKernels> on_cuda(const KernelContext& context);

  // sum += term, rounded stochastically. Both are contiguous; `first` is the index of their first element in its
  // tensor.
  virtual void accumulate(Matrix term, Matrix sum, RandomKey key, int64_t first) = 0;
  // Row i of the fp32 `partials` gets the sum of rows i, i + partials.rows and so on.
  virtual void partial_sums(Matrix x, Matrix partials) = 0;
  virtual void sum_partials(Matrix partials, const GradientSink& sink) = 0;
  // The sum of |x|^p, or the largest |x| for an infinite p, of a contiguous matrix. Not finite if an element is not.
  virtual void power_sum(Matrix x, double p, std::span<double> partials, double* out) = 0;
};

}  // namespace spillway
