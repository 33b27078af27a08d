#include "runtime/cuda/check.h"

#include "runtime/base/error.h"

namespace spillway {

void check(cudaError_t status, std::string_view action) {
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    fail("this build has no code for this GPU ({}); build in a new folder with CUDAARCHS=native",
         cudaGetErrorString(status));
  }
  if (status != cudaSuccess) fail("CUDA failed in {}: {}", action, cudaGetErrorString(status));
}

OwnedEvent create_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreate");
  return OwnedEvent(event);
}

int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, 0), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace spillway
