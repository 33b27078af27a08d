#include "runtime/cuda/own_memory.h"

#include <algorithm>
#include <utility>

#include "runtime/base/units.h"
#include "runtime/cuda/check.h"

namespace spillway {
namespace {

constexpr int64_t kLargestContext = 640 * kMiB;

std::pair<int64_t, int64_t> free_and_total() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return {free, total};
}

}  // namespace

GpuMemoryFigures gpu_memory_figures() {
  const auto [free, total] = free_and_total();
  GpuMemoryFigures figures{.total_bytes = total, .free_bytes = free};
  if (device_attribute(cudaDevAttrIntegrated) != 0) figures.kind = GpuMemory::kHosts;
#if CUDART_VERSION >= 12020  // The first that supports the GH200.
  // An older driver does not know the question.
  if (int config = 0; cudaDeviceGetAttribute(&config, cudaDevAttrNumaConfig, 0) != cudaSuccess) {
    cudaGetLastError();
  } else if (config == cudaDeviceNumaConfigNumaNode && figures.kind == GpuMemory::kOwn) {
    figures.kind = GpuMemory::kNumaNode;
    figures.numa_node = device_attribute(cudaDevAttrNumaId);
  }
#endif
  return figures;
}

OwnGpuMemory::OwnGpuMemory(const Nvml& nvml) : nvml_(nvml), free_(free_and_total().first) {
  id_ = find_own_process([&](int64_t bytes) {
    void* data = nullptr;
    if (bytes > 0 && cudaMalloc(&data, bytes) != cudaSuccess) cudaGetLastError();
    const Owned<void*, cudaFree> held(data);
    return nvml.processes();
  });
  const auto [free, total] = free_and_total();
  const int64_t held = id_ ? nvml.processes()[*id_] : total - free;
  free_ = free;
  bytes_ = std::min(held, kLargestContext);
  not_ours_ = held - bytes_;
}

// NVML is the slower to ask, and steps allocate nothing.
int64_t OwnGpuMemory::bytes() const {
  const std::lock_guard lock(mutex_);
  const int64_t free = free_and_total().first;
  const int64_t taken = std::exchange(free_, free) - free;
  if (taken == 0) return bytes_;
  const int64_t held = id_ ? nvml_.processes()[*id_] : 0;
  return bytes_ = held > 0 ? held - not_ours_ : bytes_ + taken;
}

}  // namespace spillway
