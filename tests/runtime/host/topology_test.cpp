#include <gmock/gmock.h>
#include <sched.h>

#include <cstdlib>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/host/cgroup.h"
#include "runtime/host/host.h"
#include "tests/support/files.h"

namespace spillway {
namespace {

using testing::EndsWith;

TEST(HostTopology, CountsTheCpusOfTheAffinityMask) {
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof mask, &mask), 0);
  const Topology topology;
  EXPECT_EQ(topology.cpus(), std::min(CPU_COUNT(&mask), cgroup_cpu_quota().value_or(CPU_SETSIZE)));
  EXPECT_GE(topology.numa_nodes(), 1);
}

TEST(HostTopology, FollowsARestrictedMask) {
  std::thread([] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    const Topology topology;
    EXPECT_EQ(topology.cpus(), 1);
    EXPECT_THAT(topology.describe(), testing::StartsWith("1 CPU, "));
  }).join();
}

// Has hwloc read a made-up machine: two sockets, each with one CPU, one node and one GPU.
class HostTopologyOfTwoSockets : public testing::Test {
 protected:
  HostTopologyOfTwoSockets() {
    test::write_file(folder_ / "machine.xml",
                     fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<topology version="2.0">
<object type="Machine" os_index="0" {} allowed_cpuset="0x3" allowed_nodeset="0x3">
{}{}</object>
</topology>
)",
                                 sets(3), socket(0, "0000:3b:00.0"), socket(1, "0000:af:00.0")));
    setenv("HWLOC_XMLFILE", (folder_ / "machine.xml").c_str(), 1);
  }
  ~HostTopologyOfTwoSockets() override { unsetenv("HWLOC_XMLFILE"); }

 private:
  static std::string sets(int mask) {
    return fmt::format(R"(cpuset="{0:#x}" complete_cpuset="{0:#x}" nodeset="{0:#x}" complete_nodeset="{0:#x}")", mask);
  }

  static std::string socket(int index, std::string_view gpu) {
    return fmt::format(R"(<object type="Package" os_index="{0}" {1}>
<object type="NUMANode" os_index="{0}" {1}/>
<object type="PU" os_index="{0}" {1}/>
<object type="PCIDev" pci_busid="{2}" pci_type="0302 [10de:2330] [10de:16c1] a1"/>
</object>
)",
                       index, sets(1 << index), gpu);
  }

  test::ScratchFolder folder_;
};

TEST_F(HostTopologyOfTwoSockets, PrefersTheNodeOfTheGpu) {
  EXPECT_THAT(Topology("0000:3b:00.0").describe(), EndsWith("2 NUMA nodes, memory from node 0 near the GPU"));
  const Topology second("0000:AF:00.0");  // CUDA writes capitals.
  EXPECT_THAT(second.describe(), EndsWith("2 NUMA nodes, memory from node 1 near the GPU"));
  EXPECT_EQ(HostPages(100, second).data()[99], std::byte{0});
}

TEST_F(HostTopologyOfTwoSockets, PrefersNoNodeWithoutAVisibleGpu) {
  EXPECT_THAT(Topology().describe(), EndsWith("2 NUMA nodes"));
  EXPECT_THAT(Topology("0000:01:00.0").describe(), EndsWith("2 NUMA nodes"));
}

TEST_F(HostTopologyOfTwoSockets, FindsTheCpusNearAGpu) {
  EXPECT_EQ(cpus_near("0000:3b:00.0"), "0");
  EXPECT_EQ(cpus_near("0000:AF:00.0"), "1");
  EXPECT_EQ(cpus_near(""), "0-1");
}

TEST(HostTopology, SharesAreWholeCoresWhileThereAreEnough) {
  setenv("HWLOC_SYNTHETIC", "core:4 pu:2(indexes=0,4,1,5,2,6,3,7)", 1);
  EXPECT_EQ(share_of_cpus("0-7", 1, 2), "2-3,6-7");
  EXPECT_EQ(share_of_cpus("0-7", 0, 3), "0,4");
  EXPECT_EQ(share_of_cpus("0-7", 2, 3), "2-3,6-7");
  EXPECT_EQ(share_of_cpus("1-3", 0, 3), "1");
  EXPECT_EQ(share_of_cpus("0-7", 1, 8), "4");
  EXPECT_EQ(share_of_cpus("2-3", 4, 5), "3");
  unsetenv("HWLOC_SYNTHETIC");
}

}  // namespace
}  // namespace spillway
