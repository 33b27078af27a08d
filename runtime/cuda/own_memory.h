#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "runtime/host/gpu_memory.h"
#include "runtime/host/nvml.h"

namespace spillway {

GpuMemoryFigures gpu_memory_figures();

// The GPU memory of this process: its CUDA context, and all that it takes from now on. Where NVML does not count by
// process, what others take from now on counts too.
class OwnGpuMemory {
 public:
  explicit OwnGpuMemory(const Nvml& nvml);  // Which must outlive it.

  int64_t bytes() const;

 private:
  const Nvml& nvml_;
  std::optional<unsigned> id_;
  int64_t not_ours_ = 0;  // What the program in which Spillway is a guest held already.
  mutable std::mutex mutex_;
  mutable int64_t free_;  // On the whole GPU, when it was last asked.
  mutable int64_t bytes_;
};

}  // namespace spillway
