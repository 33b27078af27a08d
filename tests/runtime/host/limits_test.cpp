#include <gmock/gmock.h>

#include <string>

#include "runtime/base/error.h"
#include "runtime/base/units.h"
#include "runtime/host/cgroup.h"
#include "runtime/host/host.h"
#include "tests/support/files.h"

namespace spillway {
namespace {

using testing::HasSubstr;

// A made-up /proc and /sys of a machine with 64 GiB free.
class HostLimits : public testing::Test {
 protected:
  HostLimits() { write("proc/meminfo", "MemTotal: 99999999 kB\nMemFree:  1024 kB\nMemAvailable:   67108864 kB\n"); }

  void write(const std::string& name, const std::string& content) const { test::write_file(root_ / name, content); }

  void write_gib(const std::string& name, int64_t gib) const { write(name, fmt::format("{}\n", gib * kGiB)); }

  void join_v2(const std::string& cgroup) const {
    write("proc/self/cgroup", "0::" + cgroup + "\n");
    write("proc/self/mountinfo",
          "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
          "30 22 0:26 / /cg rw,nosuid shared:4 master:2 - cgroup2 cgroup2 rw,nsdelegate\n");
  }

  // The mounts show the hierarchy from `subtree` down. An unused v2 hierarchy stands beside them, as systemd has it.
  void join_v1(const std::string& cgroup, const std::string& subtree = "/") const {
    write("proc/self/cgroup", fmt::format("5:cpuset:/other\n4:memory:{0}\n2:cpu,cpuacct:{0}\n0::/\n", cgroup));
    write("proc/self/mountinfo", fmt::format("39 36 0:35 {0} /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
                                             "40 36 0:36 {0} /cg/memory rw - cgroup cgroup rw,memory\n"
                                             "41 36 0:37 {0} /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
                                             "46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw\n",
                                             subtree));
  }

  HostMemoryLimit limit() const { return host_memory_limit(root_.path()); }
  std::optional<int> quota() const { return cgroup_cpu_quota(root_.path()); }

  test::ScratchFolder root_;
};

TEST_F(HostLimits, WithoutCgroupsFreeMemoryDecides) {
  EXPECT_EQ(limit().available, 64 * kGiB);
  EXPECT_EQ(limit().source, "free memory");
  EXPECT_EQ(quota(), std::nullopt);
}

TEST_F(HostLimits, WithoutMemAvailableThePageCacheIsAdded) {
  write("proc/meminfo", "MemFree: 100 kB\nActive: 999 kB\nActive(file): 20 kB\nInactive(file): 3 kB\n");
  EXPECT_EQ(limit().available, 123 * kKiB);
}

TEST_F(HostLimits, UnreadableMeminfoIsAnErrorThatNamesIt) {
  write("proc/meminfo", "");
  EXPECT_THAT([&] { limit(); }, testing::ThrowsMessage<Error>(HasSubstr("proc/meminfo")));
}

TEST_F(HostLimits, V2CountsPageCacheAsFreeButNotSharedMemory) {
  join_v2("/job");
  write_gib("cg/job/memory.max", 8);
  write_gib("cg/job/memory.current", 7);
  write("cg/job/memory.stat",
        fmt::format("anon {0}\nfile {1}\nshmem {0}\ninactive_file {2}\nactive_file {0}\n", kGiB, 6 * kGiB, 4 * kGiB));
  EXPECT_EQ(limit().available, 6 * kGiB);
  EXPECT_EQ(limit().source, "the cgroup limit of 8.00 GiB (" + (root_ / "cg/job/memory.max").string() + ")");
}

TEST_F(HostLimits, V2LimitsThatAreAbsentOrLooseLeaveFreeMemory) {
  join_v2("/slice/job");
  write("cg/slice/job/memory.max", "max\n");
  write_gib("cg/slice/memory.max", 128);
  EXPECT_EQ(limit().available, 64 * kGiB);
  EXPECT_EQ(limit().source, "free memory");
}

TEST_F(HostLimits, V2ThrottlingThresholdIsALimit) {
  join_v2("/job");
  write_gib("cg/job/memory.max", 8);
  write_gib("cg/job/memory.high", 5);
  EXPECT_EQ(limit().available, 5 * kGiB);
  EXPECT_THAT(limit().source, HasSubstr("memory.high"));
}

TEST_F(HostLimits, V2ParentThatSiblingsFillDecides) {
  join_v2("/slice/job:7/step");
  write_gib("cg/slice/job:7/step/memory.max", 8);
  write_gib("cg/slice/job:7/step/memory.current", 1);
  write_gib("cg/slice/job:7/memory.max", 32);
  write_gib("cg/slice/job:7/memory.current", 29);
  EXPECT_EQ(limit().available, 3 * kGiB);
  EXPECT_THAT(limit().source, HasSubstr("job:7/memory.max"));
}

TEST_F(HostLimits, V2ContainerSeesItselfAsTheRootAndMayBeOverItsLimit) {
  join_v2("/");
  write_gib("cg/memory.max", 4);
  EXPECT_EQ(limit().available, 4 * kGiB);
  write_gib("cg/memory.current", 5);
  EXPECT_EQ(limit().available, 0);
}

TEST_F(HostLimits, V1CountsThePageCacheOfAllDescendantsAsFree) {
  join_v1("/slurm/job");
  write("cg/memory/slurm/job/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(limit().source, "free memory");

  write_gib("cg/memory/slurm/memory.limit_in_bytes", 16);
  write_gib("cg/memory/slurm/memory.usage_in_bytes", 10);
  write("cg/memory/slurm/memory.stat",
        fmt::format("inactive_file 0\nhierarchical_memory_limit {}\ntotal_inactive_file {}\ntotal_active_file {}\n",
                    16 * kGiB, 3 * kGiB, kGiB));
  EXPECT_EQ(limit().available, 10 * kGiB);
  EXPECT_THAT(limit().source, HasSubstr("slurm/memory.limit_in_bytes"));
}

TEST_F(HostLimits, V1ContainerMountsOnlyItsSubtree) {
  join_v1("/docker/abc/worker", "/docker/abc");
  write_gib("cg/memory/memory.limit_in_bytes", 6);
  EXPECT_EQ(limit().available, 6 * kGiB);
  write_gib("cg/memory/worker/memory.limit_in_bytes", 2);
  EXPECT_EQ(limit().available, 2 * kGiB);
}

TEST_F(HostLimits, V1ContainerLearnsOfAHiddenParent) {
  join_v1("/", "/pod/abc");
  write("cg/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write_gib("cg/memory/memory.usage_in_bytes", 1);
  write("cg/memory/memory.stat", fmt::format("hierarchical_memory_limit {}\n", 12 * kGiB));
  EXPECT_EQ(limit().available, 11 * kGiB);
}

TEST_F(HostLimits, ReadsEscapedMountPointsAndPassesOverBrokenLines) {
  write("proc/self/cgroup", "nonsense\n\n0::/job\n");
  write("proc/self/mountinfo", "- cgroup2\n\n30 22 0:26 / /my\\040groups rw - cgroup2 none rw\n");
  write("my groups/memory.max", "12abc\n");
  write_gib("my groups/job/memory.max", 3);
  EXPECT_EQ(limit().available, 3 * kGiB);
}

TEST_F(HostLimits, V2CpuQuotaIsTheTightestRoundedUp) {
  join_v2("/slice/job");
  write("cg/slice/job/cpu.max", "max 100000\n");
  EXPECT_EQ(quota(), std::nullopt);
  write("cg/slice/cpu.max", "250000 100000\n");
  EXPECT_EQ(quota(), 3);
  write("cg/slice/job/cpu.max", "10000 100000\n");
  EXPECT_EQ(quota(), 1);
}

TEST_F(HostLimits, V1CpuQuota) {
  join_v1("/job");
  write("cg/cpu,cpuacct/job/cpu.cfs_period_us", "50000\n");
  write("cg/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(quota(), std::nullopt);
  write("cg/cpu,cpuacct/job/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(quota(), 4);
}

}  // namespace
}  // namespace spillway
