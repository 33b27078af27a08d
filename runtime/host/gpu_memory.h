#pragma once

// What a GPU and its host have free, where the two count some of the same memory. `root` stands for "/".

#include "runtime/host/host.h"
#include "runtime/kernels/backend.h"

namespace spillway {

// As CUDA gives them.
struct GpuMemoryFigures {
  GpuMemory kind = GpuMemory::kOwn;
  int numa_node = -1;  // Of the GPU's memory, if it is one.
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
};

// What allocations can get. CUDA leaves out the files that the kernel has cached there, and drops for them.
int64_t available_gpu_bytes(const GpuMemoryFigures& gpu, const std::filesystem::path& root = "/");

// host_memory_limit(), without the GPUs' own memory where the kernel counts that in.
HostMemoryLimit host_memory_beside(GpuMemory kind, const std::filesystem::path& root = "/");

}  // namespace spillway
