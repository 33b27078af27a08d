#include "runtime/kernels/backend.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/own_memory.h"
#include "runtime/kernels/fp8_cast.h"
#include "runtime/kernels/fp8_grouped_products.h"
#include "runtime/kernels/grouped_products.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/routing.h"

namespace spillway {
namespace {

class CudaEvent final : public Event {
 public:
  // Waiters sleep instead of spinning, since the CPU update needs every core.
  explicit CudaEvent(bool timed) : event_(create_event(cudaEventBlockingSync | (timed ? 0 : cudaEventDisableTiming))) {}

  void synchronize() override { check(cudaEventSynchronize(get()), "cudaEventSynchronize"); }

  double seconds_since(const Event& earlier) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).get(), get()), "timing");
    return milliseconds * 1e-3;
  }

  cudaEvent_t get() const { return event_.get(); }

 private:
  OwnedEvent event_;
};

class CudaStream final : public Stream {
 public:
  CudaStream() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    stream_.reset(stream);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "a copy");
  }

  void record(Event& event) override {
    check(cudaEventRecord(static_cast<CudaEvent&>(event).get(), stream_.get()), "cudaEventRecord");
  }

  void wait(Event& event) override {
    check(cudaStreamWaitEvent(stream_.get(), static_cast<CudaEvent&>(event).get()), "cudaStreamWaitEvent");
  }

  void synchronize() override {
    record(drained_);
    drained_.synchronize();
  }

  void* cuda_stream() override { return stream_.get(); }

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  CudaEvent drained_{false};
};

// The first call that needs a context makes one, so this comes before all others.
std::string start_gpu() {
  check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "cudaSetDeviceFlags");
  std::array<char, 32> bus{};
  check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), 0), "cudaDeviceGetPCIBusId");
  return bus.data();
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(bool deterministic, std::string cache_folder)
      : deterministic_(deterministic),
        cache_folder_(std::move(cache_folder)),
        device_{.pci_bus_id = start_gpu()},
        nvml_(device_.pci_bus_id),
        own_(nvml_) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "cudaGetDeviceProperties");
    const GpuMemoryFigures memory = gpu_memory_figures();
    device_.name = properties.name;
    device_.is_gpu = true;
    device_.total_bytes = memory.total_bytes;
    device_.usable_bytes = std::min(memory.total_bytes, available_gpu_bytes(memory) + own_.bytes());
    device_.abilities = gpu_abilities();
    device_.memory = memory.kind;
    // The driver limits a kernel's time where a display server runs, and under WSL.
    device_.drives_display = nvml_.drives_display() || device_attribute(cudaDevAttrKernelExecTimeout) != 0;
  }

  const DeviceInfo& device() const override { return device_; }
  int64_t used_bytes() const override { return own_.bytes(); }

  MemoryHold allocate(int64_t bytes) override {
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) {
      cudaGetLastError();
      fail("the GPU has {} free, not the {} that were planned; lower --gpu-memory",
           format_bytes(gpu_memory_figures().free_bytes), format_bytes(bytes));
    }
    MemoryHold memory(static_cast<std::byte*>(data), [](std::byte* held) { cudaFree(held); });
    check(cudaMemset(data, 0, bytes), "cudaMemset");
    check(cudaDeviceSynchronize(), "cudaMemset");
    return memory;
  }

  MemoryHold pin(std::byte* data, int64_t bytes) override {
    if (const cudaError_t status = cudaHostRegister(data, bytes, cudaHostRegisterDefault); status != cudaSuccess) {
      cudaGetLastError();
      fail("cudaHostRegister gave {}: {}", cudaGetErrorName(status), cudaGetErrorString(status));
    }
    return {data, [](std::byte* held) { cudaHostUnregister(held); }};
  }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CudaStream>(); }
  std::unique_ptr<Event> make_event(bool timed) override { return std::make_unique<CudaEvent>(timed); }

  std::unique_ptr<Kernels> make_kernels(Stream& stream) override {
    auto kernels = std::make_unique<Kernels>(KernelContext{stream.cuda_stream(), deterministic_, cache_folder_});
    // These hold a little memory, and allocating it inside a step would wait for the other streams.
    kernels->of<ProductKernels>();
    kernels->of<RoutingKernels>();
    kernels->of<HopperGroupedProducts>();
    kernels->of<PortableGroupedProducts>();
    kernels->of<Fp8CastKernels>();
    kernels->of<Fp8GroupedProducts>();
    return kernels;
  }

 private:
  bool deterministic_;
  std::string cache_folder_;
  DeviceInfo device_;
  Nvml nvml_;
  OwnGpuMemory own_;
};

}  // namespace

std::string why_no_gpu() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return status == cudaErrorInsufficientDriver ? "there is no NVIDIA driver, or it is older than this build's CUDA"
                                                 : cudaGetErrorString(status);
  }
  return device_attribute(cudaDevAttrComputeCapabilityMajor) < 8 ? "the GPU's compute capability is below 8.0" : "";
}

std::unique_ptr<Backend> make_cuda_backend(bool deterministic, const std::string& cache_folder) {
  if (const std::string reason = why_no_gpu(); !reason.empty()) refuse("no GPU can be used: {}", reason);
  return std::make_unique<CudaBackend>(deterministic, cache_folder);
}

}  // namespace spillway
