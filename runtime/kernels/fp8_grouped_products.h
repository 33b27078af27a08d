#pragma once

#include "runtime/kernels/fp8_matrix.h"
#include "runtime/kernels/grouped_products.h"

namespace spillway {

// ExpertProducts from codes: out = a * b^T for each of a run of experts.
//
//   result           a                              b                            out
//   outputs          the inputs                     the run's weights            the outputs
//   input gradient   the outputs' gradient          those weights, transposed    the inputs' gradient
//   weight gradient  that gradient, transposed      the inputs, transposed       the run's gradient
//
// Slots are transposed as Fp8Cast does it, with a run for each expert.
struct Fp8ExpertProducts {
  ExpertProducts::Result result = ExpertProducts::Result::kOutputs;
  Fp8Matrix a;
  Fp8Matrix b;
  Matrix out;
  int64_t rows = 0;  // Of one expert's matrix.
  int64_t cols = 0;
  const int32_t* counts = nullptr;  // In device memory: each expert's slots, from expert 0 on.
  int first_expert = 0;
  int experts = 0;
  bool accumulate = false;  // Into an fp32 weight gradient.
};

// CUTLASS's, in one launch. Only Hopper GPUs have it.
class Fp8GroupedProducts : public KernelFamily {
 public:
  static std::unique_ptr<Fp8GroupedProducts> on_cuda(const KernelContext& context);

  virtual void multiply_experts(const Fp8ExpertProducts& products) = 0;
};

}  // namespace spillway
