#include "tools/reports/gpu_list.h"

#include <cudnn.h>
#include <fmt/core.h>

#include <array>

#include "runtime/cuda/check.h"

namespace spillway {

GpuList list_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  GpuList list;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    std::array<char, 32> bus{};
    check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), index), "cudaDeviceGetPCIBusId");
    list.devices.push_back(
        {fmt::format("{} (compute capability {}.{})", properties.name, properties.major, properties.minor), bus.data(),
         true, static_cast<int64_t>(properties.totalGlobalMem)});
  }
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  const size_t cudnn = cudnnGetVersion();
  list.versions = fmt::format("built with CUDA {}.{}; driver for CUDA {}.{}; cuDNN {}.{}.{}", CUDART_VERSION / 1000,
                              CUDART_VERSION % 1000 / 10, driver / 1000, driver % 1000 / 10, cudnn / 10000,
                              cudnn % 10000 / 100, cudnn % 100);
  return list;
}

}  // namespace spillway
