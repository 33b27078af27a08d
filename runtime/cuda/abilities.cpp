#include <cudnn.h>

#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/hopper/grouped_kernel.h"
#include "runtime/kernels/backend.h"

namespace spillway {
namespace {

int cudnn_version() {
  try {
    return static_cast<int>(cudnnGetVersion());
  } catch (const Refusal&) {
    return 0;  // It or NVRTC does not load. The plan says so where that matters.
  }
}

}  // namespace

Abilities gpu_abilities() {
  const Abilities own{
      10 * device_attribute(cudaDevAttrComputeCapabilityMajor) + device_attribute(cudaDevAttrComputeCapabilityMinor),
      cudnn_version(), hopper::has_grouped_kernel()};
  const char* pose = std::getenv(kPoseVariable);  // NOLINT(concurrency-mt-unsafe)
  return pose != nullptr && *pose != '\0' ? posing_as(own, pose) : own;
}

}  // namespace spillway
