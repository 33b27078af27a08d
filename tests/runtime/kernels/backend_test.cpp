// What every backend's memory, streams and events must do.

#include "tests/support/backend_test.h"

#include <algorithm>
#include <thread>

#include "runtime/base/units.h"
#include "runtime/host/host.h"
#include "runtime/kernels/basic.h"

namespace spillway::test {
namespace {

class Streams : public BackendTest {};
ON_EACH_BACKEND(Streams);

TEST_P(Streams, MemoryComesZeroedAndCounted) {
  constexpr int64_t kBytes = 8 * kMiB;
  Backend& backend = device().backend();
  EXPECT_EQ(backend.device().is_gpu, on_gpu());
  EXPECT_LE(backend.device().usable_bytes, backend.device().total_bytes);
  for (int round = 0; round < 2; ++round) {
    const MemoryHold memory = backend.allocate(kBytes);
    EXPECT_GE(backend.used_bytes(), kBytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
    EXPECT_TRUE(device().download(memory.get(), kBytes) == std::vector<std::byte>(kBytes));
    kernels().of<BasicKernels>().fill(memory.get(), kBytes, 1);
    device().stream().synchronize();
  }
}

TEST_P(Streams, TooLargeAnAllocationFailsAndLeavesTheBackendUsable) {
  const auto backend = on_gpu() ? make_cuda_backend(true) : make_cpu_backend({.capacity = kMiB});
  EXPECT_THROW(backend->allocate(backend->device().total_bytes + 1), Error);
  for (int round = 0; round < 2; ++round) EXPECT_NE(backend->allocate(kMiB), nullptr);
}

// Upload, compute and download, each on its own stream and issued by its own thread, as the executor does.
TEST_P(Streams, EventsOrderWorkAcrossStreamsAndCanBeRecordedAgain) {
  constexpr int64_t kCount = kMiB;
  constexpr int64_t kBytes = 4 * kCount;
  Backend& backend = device().backend();
  const HostPages pages(2 * kBytes, Topology());
  const MemoryHold pin = backend.pin(pages.data(), pages.bytes());
  ASSERT_NE(pin, nullptr);
  const Matrix x = device().blank(DType::kFp32, kCount / 1024, 1024);
  device().stream().synchronize();
  const auto up = backend.make_stream();
  const auto down = backend.make_stream();
  const auto uploaded = backend.make_event(false);
  const auto computed = backend.make_event(false);
  const auto downloaded = backend.make_event(false);
  auto* host = reinterpret_cast<float*>(pages.data());
  for (const float value : {1.0F, 3.0F, 5.0F}) {
    std::fill_n(host, kCount, value);
    std::thread([&] {
      up->copy(x.data, pages.data(), kBytes);
      up->record(*uploaded);
    }).join();
    device().stream().wait(*uploaded);
    for (int doubling = 0; doubling < 8; ++doubling) kernels().of<BasicKernels>().add(x, x, x);
    device().stream().record(*computed);
    std::thread([&] {
      down->wait(*computed);
      down->copy(pages.data() + kBytes, x.data, kBytes);
      down->record(*downloaded);
    }).join();
    downloaded->synchronize();
    EXPECT_EQ(std::count(host + kCount, host + 2 * kCount, 256 * value), kCount);
  }
}

TEST_P(Streams, TimedEventsFollowTheOrderOfTheStream) {
  std::vector<std::unique_ptr<Event>> events;
  for (int i = 0; i < 3; ++i) {
    device().blank(DType::kFp32, 1024, 1024);
    device().stream().record(*events.emplace_back(device().backend().make_event(true)));
  }
  events.back()->synchronize();
  EXPECT_GT(events[1]->seconds_since(*events[0]), 0);
  EXPECT_GT(events[2]->seconds_since(*events[0]), events[1]->seconds_since(*events[0]));
  EXPECT_EQ(device().stream().cuda_stream() != nullptr, on_gpu());
}

}  // namespace
}  // namespace spillway::test
