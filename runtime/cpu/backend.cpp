#include "runtime/kernels/backend.h"

#include <atomic>
#include <cstring>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/base/random.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/host/host.h"

namespace spillway {
namespace {

// A stream's own thread does its work, so whatever is recorded has already happened.
class CpuEvent final : public Event {
 public:
  void synchronize() override {}
  double seconds_since(const Event& earlier) const override {
    return time - static_cast<const CpuEvent&>(earlier).time;
  }

  double time = 0;
};

class CpuStream final : public Stream {
 public:
  CpuStream(bool delayed, RandomKey key) : delayed_(delayed), key_(key) {}

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    pause();
    std::memcpy(to, from, bytes);
  }

  void record(Event& event) override {
    static_cast<CpuEvent&>(event).time = seconds_now();
    pause();
  }

  void wait(Event& /*event*/) override { pause(); }
  void synchronize() override {}

 private:
  void pause() {
    if (!delayed_) return;
    const uint32_t random = key_.bits(pauses_++);
    if (random % 4 == 0) std::this_thread::sleep_for(std::chrono::microseconds((random >> 8) % 500));
  }

  bool delayed_;
  RandomKey key_;
  uint32_t pauses_ = 0;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuBackendOptions& options) : options_(options) {
    const int64_t usable = std::min(options.capacity, host_memory_limit().available);
    device_ = {.name = "CPU", .total_bytes = usable, .usable_bytes = usable};
  }

  const DeviceInfo& device() const override { return device_; }
  int64_t used_bytes() const override { return used_; }

  MemoryHold allocate(int64_t bytes) override {
    if (bytes > options_.capacity - used_) {
      fail("out of device memory: {} wanted, {} of {} in use", format_bytes(bytes), format_bytes(used_),
           format_bytes(options_.capacity));
    }
    auto pages = std::make_shared<HostPages>(bytes, topology_);
    used_ += bytes;
    return {pages->data(), [this, pages](std::byte*) { used_ -= pages->bytes(); }};
  }

  MemoryHold pin(std::byte* data, int64_t bytes) override {
    if (bytes > options_.most_pinned) fail("this backend pins at most {} at once", format_bytes(options_.most_pinned));
    return {data, [](std::byte*) {}};
  }

  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<CpuStream>(options_.delay_seed != 0, RandomKey{options_.delay_seed}.with(streams_++));
  }

  std::unique_ptr<Event> make_event(bool /*timed*/) override { return std::make_unique<CpuEvent>(); }
  std::unique_ptr<Kernels> make_kernels(Stream& /*stream*/) override { return std::make_unique<Kernels>(); }

 private:
  CpuBackendOptions options_;
  Topology topology_;
  DeviceInfo device_;
  std::atomic<int64_t> used_ = 0;
  uint64_t streams_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const CpuBackendOptions& options) {
  return std::make_unique<CpuBackend>(options);
}

}  // namespace spillway
