#include "runtime/kernels/backend.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/cuda/check.h"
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

int64_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<int64_t>(free);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(bool deterministic, std::string cache_folder)
      : deterministic_(deterministic), cache_folder_(std::move(cache_folder)) {
    check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "cudaSetDeviceFlags");
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, 0), "cudaGetDeviceProperties");
    std::array<char, 32> bus{};
    check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), 0), "cudaDeviceGetPCIBusId");
    // The context exists before memory can be asked about. More in use than a context takes is other processes'.
    constexpr int64_t kLargestContext = 640 * kMiB;
    const auto total = static_cast<int64_t>(properties.totalGlobalMem);
    device_ = {properties.name, bus.data(), true, total, std::min(total, free_bytes() + kLargestContext),
               gpu_abilities()};
  }

  const DeviceInfo& device() const override { return device_; }
  int64_t used_bytes() const override { return device_.usable_bytes - free_bytes(); }

  MemoryHold allocate(int64_t bytes) override {
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) != cudaSuccess) {
      cudaGetLastError();
      fail("the GPU has {} free, not the {} that were planned; lower --gpu-memory", format_bytes(free_bytes()),
           format_bytes(bytes));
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
    return kernels;
  }

 private:
  bool deterministic_;
  std::string cache_folder_;
  DeviceInfo device_;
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
