#pragma once

// CUTLASS's grouped products for Hopper GPUs, from fp8 codes.

#include <cuda_runtime_api.h>

#include "runtime/cuda/hopper/grouped_kernel.h"

namespace spillway::hopper {

// Fp8ExpertProducts in plain numbers. The first side is e4m3 for the outputs and e5m2 otherwise; the second is e4m3.
struct Fp8GroupedCall {
  struct Side {
    const uint8_t* codes = nullptr;
    int64_t stride = 0;
    const float* scale = nullptr;
  };

  GroupedCall::Result result = GroupedCall::Result::kOutputs;
  Side a;
  Side b;
  std::byte* out = nullptr;
  int64_t out_stride = 0;
  bool fp32_out = false;  // Otherwise bf16.
  bool accumulate = false;
  int rows = 0;  // Of one expert's matrix.
  int cols = 0;
  int run_grain = 0;  // In a transpose, each expert's slots start at a multiple of it.
  const int32_t* counts = nullptr;
  int first_expert = 0;
  int experts = 0;
};

// Returns null, or what went wrong.
const char* launch_grouped(const Fp8GroupedCall& call, void* scratch, int multiprocessors, cudaStream_t stream);

}  // namespace spillway::hopper
