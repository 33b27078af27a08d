#pragma once

#include <algorithm>

#include "optim/session/blueprint.h"
#include "runtime/host/host.h"

namespace spillway {

// The run's measured peaks. On the CPU backend the arena counts as the device's memory, and not again as the host's.
class MemoryMeter {
 public:
  explicit MemoryMeter(const Blueprint& blueprint)
      : backend_(blueprint.backend()), probe_peak_(blueprint.probe_peak()) {}

  int64_t device_peak() { return device_peak_ = std::max(device_peak_, backend_.used_bytes()); }

  // The kernel keeps one peak for a process. While that is the probe's, which came before the run, samples stand in.
  int64_t host_peak() {
    const int64_t peak = peak_resident_bytes();
    host_peak_ = std::max(host_peak_, peak > probe_peak_ ? peak : resident_bytes());
    return host_peak_ - (backend_.device().is_gpu ? 0 : backend_.used_bytes());
  }

 private:
  const Backend& backend_;
  int64_t probe_peak_;
  int64_t device_peak_ = 0;
  int64_t host_peak_ = 0;
};

}  // namespace spillway
