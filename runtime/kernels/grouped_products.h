#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// outputs = inputs * weights^T for each of a run of experts, or a derivative of that: two of the matrices give the
// third.
struct ExpertProducts {
  enum class Result : uint8_t { kOutputs, kInputGradient, kWeightGradient };

  Result result = Result::kOutputs;
  Matrix inputs;  // These two have a row a slot, sorted by expert, from expert 0 on.
  Matrix outputs;
  Matrix weights;                   // The run's matrices, one below the other.
  const int32_t* counts = nullptr;  // In device memory: each expert's slots, from expert 0 on.
  int first_expert = 0;
  bool accumulate = false;  // Into an fp32 weight gradient.
};

// The products of many small experts in one launch. Their sizes never leave the device. Only GPUs have it, and
// ops::choose_experts says which takes a shape. Rows are aligned to 16 bytes.
class GroupedProducts : public KernelFamily {
 public:
  virtual void multiply_experts(const ExpertProducts& products) = 0;
};

// CUTLASS's, in bf16.
class HopperGroupedProducts : public GroupedProducts {
 public:
  static std::unique_ptr<HopperGroupedProducts> on_cuda(const KernelContext& context);
};

// Our own, for every GPU and both 16-bit types.
class PortableGroupedProducts : public GroupedProducts {
 public:
  static std::unique_ptr<PortableGroupedProducts> on_cuda(const KernelContext& context);
};

}  // namespace spillway
