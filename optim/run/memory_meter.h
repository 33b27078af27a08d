#pragma once

#include <algorithm>

#include "runtime/host/host.h"
#include "runtime/kernels/backend.h"

namespace spillway {

// Measured peaks. On the CPU backend the arena counts as the device's memory, and not again as the host's.
class MemoryMeter {
 public:
  explicit MemoryMeter(const Backend& backend) : backend_(backend) {}

  int64_t device_peak() { return device_peak_ = std::max(device_peak_, backend_.used_bytes()); }
  int64_t host_peak() const { return peak_resident_bytes() - (backend_.device().is_gpu ? 0 : backend_.used_bytes()); }

 private:
  const Backend& backend_;
  int64_t device_peak_ = 0;
};

}  // namespace spillway
