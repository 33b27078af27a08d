#include "runtime/host/nvml.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "runtime/base/units.h"
#include "runtime/kernels/backend.h"

namespace spillway {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

TEST(OwnProcess, IsTheOneWhoseMemoryFollows) {
  int64_t growing = 0;
  const auto list = [&](int64_t bytes) {
    // One that has our id in the container by chance, one that is starting, and ours.
    return GpuProcesses{{getpid(), 500 * kMiB}, {7, growing += 32 * kMiB}, {4000001, 500 * kMiB + bytes}};
  };
  EXPECT_EQ(find_own_process(list), 4000001);
}

TEST(OwnProcess, IsNotGuessed) {
  EXPECT_FALSE(find_own_process([](int64_t) { return GpuProcesses{}; }));
  EXPECT_FALSE(find_own_process([](int64_t) { return GpuProcesses{{getpid(), 0}}; }));
  EXPECT_FALSE(find_own_process([](int64_t bytes) { return GpuProcesses{{1, bytes}, {2, bytes}}; }));
}

TEST(Slowness, AHealthyCardAtItsPowerLimitHasNoCause) {
  EXPECT_THAT(causes_of_slowness({0x4, 1400, 1980, 70, 700000, 700000, 16, 16, 2}, 2), IsEmpty());
  EXPECT_THAT(causes_of_slowness({}, 1), IsEmpty());
}

TEST(Slowness, EachCauseIsNamed) {
  EXPECT_THAT(
      causes_of_slowness({0x48, 345, 1980, 91}, 1),
      ElementsAre("the GPU runs at 345 of 1980 MHz and 91 C, held down by the hardware's own protection and heat"));
  EXPECT_THAT(causes_of_slowness({0x4, 1400, 1980, 50, 200000, 700000, 4, 16, 3}, 1),
              ElementsAre("the GPU's power is limited to 200 of 700 W", "2 other processes use the GPU",
                          "the GPU has 4 of its 16 PCIe lanes"));
}

TEST(Nvml, SaysNothingOfAGpuThatIsNotThere) {
  const Nvml nvml("0000:ff:1f.0");
  EXPECT_THAT(nvml.processes(), IsEmpty());
  EXPECT_EQ(nvml.condition().megahertz, 0);
  EXPECT_FALSE(nvml.drives_display());
}

TEST(Nvml, DescribesTheGpuInUse) {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  const std::unique_ptr<Backend> backend = make_cuda_backend(true);
  const GpuCondition gpu = Nvml(backend->device().pci_bus_id).condition();
  EXPECT_GT(gpu.megahertz, 0);
  EXPECT_GE(gpu.most_megahertz, gpu.megahertz);
  const int64_t before = backend->used_bytes();
  const MemoryHold memory = backend->allocate(256 * kMiB);
  EXPECT_NEAR(backend->used_bytes() - before, 256 * kMiB, 4 * kMiB);
}

}  // namespace
}  // namespace spillway
