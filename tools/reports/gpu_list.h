#pragma once

#include <string>
#include <vector>

#include "runtime/kernels/backend.h"

namespace spillway {

struct GpuList {
  std::vector<DeviceInfo> devices;  // Without `usable_bytes`, which only a context on each could tell.
  std::string versions;             // Of the driver and the libraries.
};

// All that this process may use, in CUDA's order.
#ifdef SPILLWAY_HAS_CUDA
GpuList list_gpus();
#else
inline GpuList list_gpus() { return {}; }
#endif

}  // namespace spillway
