#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "runtime/kernels/abilities.h"
#include "runtime/kernels/kernels.h"

namespace spillway {

// A point in a stream. It may be waited on only after it is recorded.
class Event {
 public:
  virtual ~Event() = default;
  virtual void synchronize() = 0;
  virtual double seconds_since(const Event& earlier) const = 0;  // Both must be timed events.
};

// A queue of work, fed by one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  virtual void record(Event& event) = 0;
  virtual void wait(Event& event) = 0;
  virtual void synchronize() = 0;
  virtual void* cuda_stream() { return nullptr; }  // Null where the work runs on the CPU.
};

// Releases device memory, or unpins host memory, when it goes.
using MemoryHold = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// How a GPU's memory relates to the host's.
enum class GpuMemory : uint8_t {
  kOwn,
  kNumaNode,  // Its own, but the kernel counts it among the host's and may keep files there, as on a GH200.
  kHosts,     // The very same, as on a DGX Spark.
};

struct DeviceInfo {
  std::string name;
  std::string pci_bus_id;
  bool is_gpu = false;
  int64_t total_bytes = 0;
  int64_t usable_bytes = 0;  // What this process may hold in all, its CUDA context included.
  Abilities abilities;
  GpuMemory memory = GpuMemory::kOwn;
  bool drives_display = false;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual const DeviceInfo& device() const = 0;
  virtual int64_t used_bytes() const = 0;  // Measured device memory of this process.

  virtual MemoryHold allocate(int64_t bytes) = 0;              // Zeroed.
  virtual MemoryHold pin(std::byte* data, int64_t bytes) = 0;  // Throws Error with the reason if the system refuses.

  virtual std::unique_ptr<Stream> make_stream() = 0;
  virtual std::unique_ptr<Event> make_event(bool timed) = 0;
  virtual std::unique_ptr<Kernels> make_kernels(Stream& stream) = 0;
};

struct CpuBackendOptions {
  int64_t capacity = INT64_MAX;     // A hard cap on the "device" arena.
  uint64_t delay_seed = 0;          // If not 0, streams pause at random, which shakes out missing waits.
  int64_t most_pinned = INT64_MAX;  // Larger blocks are refused, as a system may do.
};

std::unique_ptr<Backend> make_cpu_backend(const CpuBackendOptions& options = {});

// Empty if a GPU can be used; otherwise the reason.
std::string why_no_gpu();

// Of the GPU in use, or of the one that the environment has it pose as.
Abilities gpu_abilities();

// Makes GPU `local_rank` modulo their count the first for the whole process, and so the one that every thread uses. It
// must come before CUDA starts, and the first choice stands. Returns the GPU's PCI bus id, or nothing if there is none.
std::string choose_gpu(int local_rank);

// `deterministic` keeps to kernels that give the same bits on every run. Otherwise the fastest are found by
// measuring, and remembered in `cache_folder` if there is one.
std::unique_ptr<Backend> make_cuda_backend(bool deterministic, const std::string& cache_folder = "");

}  // namespace spillway
