#pragma once

// CUTLASS's grouped products for Hopper GPUs, in bf16.

#include <cuda_runtime_api.h>

#include "runtime/cuda/grouped_call.h"

namespace spillway::hopper {

constexpr int kMostGroups = 1024;
constexpr size_t kScratchBytes = 320 << 10;

// False without CUTLASS, or with a CUDA older than 12.3.
bool has_grouped_kernel();

// Returns null, or what went wrong.
const char* launch_grouped(const GroupedCall& call, void* scratch, int multiprocessors, cudaStream_t stream);

}  // namespace spillway::hopper
