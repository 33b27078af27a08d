#include <fmt/core.h>

#include "runtime/host/gpu_memory.h"

#include <gtest/gtest.h>

#include "runtime/base/units.h"
#include "tests/support/files.h"

namespace spillway {
namespace {

class GpuAndHostMemory : public testing::Test {
 protected:
  void set_available(int64_t gib) const {
    test::write_file(root_ / "proc/meminfo", fmt::format("MemAvailable: {} kB\n", gib * kMiB));
  }

  void add_node(int node, const std::string& cpus, int64_t free_gib, int64_t cached_gib) const {
    const std::filesystem::path folder = root_ / fmt::format("sys/devices/system/node/node{}", node);
    test::write_file(folder / "cpulist", cpus + "\n");
    test::write_file(folder / "meminfo", fmt::format("Node {0} MemTotal:  999999999 kB\nNode {0} MemFree:  {1} kB\n"
                                                     "Node {0} Active(file): 0 kB\nNode {0} Inactive(file):  {2} kB\n",
                                                     node, free_gib * kMiB, cached_gib * kMiB));
  }

  test::ScratchFolder root_;
};

TEST_F(GpuAndHostMemory, AnOrdinaryCardHasWhatCudaSays) {
  set_available(100);
  EXPECT_EQ(available_gpu_bytes({GpuMemory::kOwn, -1, 24 * kGiB, 20 * kGiB}, root_.path()), 20 * kGiB);
  EXPECT_EQ(host_memory_beside(GpuMemory::kOwn, root_.path()).available, 100 * kGiB);
}

TEST_F(GpuAndHostMemory, ASparkAlsoHasWhatThePageCacheHolds) {
  set_available(110);
  EXPECT_EQ(available_gpu_bytes({GpuMemory::kHosts, -1, 120 * kGiB, 30 * kGiB}, root_.path()), 110 * kGiB);
}

TEST_F(GpuAndHostMemory, AGh200CountsEachByteOnce) {
  set_available(400 + 50 + 70 + 30);
  add_node(0, "0-71", 400, 50);
  add_node(1, "", 70, 30);
  add_node(2, "", 0, 0);
  EXPECT_EQ(host_memory_beside(GpuMemory::kNumaNode, root_.path()).available, 450 * kGiB);
  EXPECT_EQ(available_gpu_bytes({GpuMemory::kNumaNode, 1, 100 * kGiB, 70 * kGiB}, root_.path()), 95 * kGiB);
  EXPECT_EQ(available_gpu_bytes({GpuMemory::kNumaNode, 1, 100 * kGiB, 99 * kGiB}, root_.path()), 99 * kGiB);
}

}  // namespace
}  // namespace spillway
