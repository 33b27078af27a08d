#pragma once

#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// Small weights of which each expert has its own. All arrays are in device memory.
class ExpertTermKernels : public KernelFamily {
 public:
  static std::unique_ptr<ExpertTermKernels> on_cpu();
  static std::unique_ptr<ExpertTermKernels> on_cuda(const KernelContext& context);

  // `sorted` has counts[i] rows for row i of `biases`, which they get added.
  virtual void add_biases(Matrix sorted, const int32_t* counts, Matrix biases) = 0;
  // Row i of the fp32 `sums` gets the sum of those rows.
  virtual void sum_by_expert(Matrix sorted, const int32_t* counts, Matrix sums) = 0;

  // out[slot] = weights[slot] * scales[experts[slot]]
  virtual void scale_slots(const float* weights, std::span<const int32_t> experts, Matrix scales, float* out) = 0;
  // Element i of `sums` gets the sum of a[slot] * b[slot] over expert i's slots.
  virtual void sum_slots(const float* a, const float* b, std::span<const int32_t> experts, std::span<float> sums) = 0;
};

}  // namespace spillway
