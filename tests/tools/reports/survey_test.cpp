#include "tools/reports/survey.h"

#include <gmock/gmock.h>

#include "runtime/base/units.h"
#include "tests/support/files.h"

namespace spillway {
namespace {

using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::Optional;

void put(const std::filesystem::path& file, std::string_view content) {
  std::filesystem::create_directories(file.parent_path());
  test::write_file(file, content);
}

TEST(Survey, ReadsTheHostsFacts) {
  const test::ScratchFolder root;
  put(root / "proc/meminfo", "MemTotal: 4194304 kB\nMemAvailable: 1048576 kB\n");
  EXPECT_THAT(read_host_facts(root.path()),
              FieldsAre("", 4 * kGiB, FieldsAre(kGiB, "free memory"), ::testing::Eq(std::nullopt), ""));

  put(root / "proc/cpuinfo", "processor\t: 0\nmodel\t\t: 143\nmodel name\t: Some Xeon 8480+\n");
  put(root / "sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]\n");
  put(root / "proc/self/cgroup", "0::/jobs/mine\n");
  put(root / "proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  put(root / "sys/fs/cgroup/jobs/memory.max", "2147483648\n");
  put(root / "sys/fs/cgroup/jobs/mine/memory.max", "3221225472\n");
  EXPECT_THAT(read_host_facts(root.path()),
              FieldsAre("Some Xeon 8480+", _, _, Optional(FieldsAre(2 * kGiB, _, _)), "never"));
}

TEST(Survey, ReadsALinkByCudasSpellingOfItsAddress) {
  const test::ScratchFolder root;
  EXPECT_FALSE(read_pci_link("0000:3B:00.0", root.path()));
  const std::filesystem::path device = root / "sys/bus/pci/devices/0000:3b:00.0";
  put(device / "current_link_width", "8\n");
  put(device / "max_link_width", "16\n");
  put(device / "max_link_speed", "32.0 GT/s PCIe\n");
  put(device / "numa_node", "1\n");
  EXPECT_THAT(read_pci_link("0000:3B:00.0", root.path()), Optional(FieldsAre("32.0 GT/s PCIe", 8, 16, 1)));
}

TEST(Survey, FindsWhatCanBePinnedAndWhyNoMore) {
  EXPECT_THAT(try_pinning(*make_cpu_backend(), 16 * kMiB), FieldsAre(16 * kMiB, 16 * kMiB, _, ""));
  EXPECT_THAT(try_pinning(*make_cpu_backend({.most_pinned = 0}), 16 * kMiB),
              FieldsAre(16 * kMiB, 0, _, HasSubstr("pins at most")));
}

Survey healthy() {
  return {.gpus = {{{"H100", "0000:3B:00.0", true, 80 * kGiB}}, "versions"},
          .links = {PciLink{"32.0 GT/s PCIe", 16, 16, 1}},
          .host = {"Xeon", 126 * kGiB, {122 * kGiB, "free memory"}, std::nullopt, "madvise"},
          .cpus = 16,
          .installed_cpus = 64,
          .vector_unit = VectorUnit::kAvx512,
          .pinning = Pinning{4 * kGiB, 4 * kGiB, 0.5},
          .disks = {{"/runs", 1000 * kGiB}},
          .has_python = true,
          .machine = reference_machine()};
}

TEST(Survey, AHealthyMachineIsOnlyToldWhatItHolds) {
  EXPECT_THAT(advice_for(healthy()), ElementsAre(HasSubstr("up to 15.1 billion")));
  EXPECT_THAT(survey_text(healthy()), HasSubstr("at 0000:3B:00.0, 16 of 16 lanes, up to 32.0 GT/s PCIe, NUMA node 1"));
  EXPECT_THAT(survey_text(healthy()), HasSubstr("at least 4.00 GiB"));
}

TEST(Survey, EachFaultGetsItsOwnAdvice) {
  const std::vector<std::pair<const char*, void (*)(Survey&)>> faults = {
      {"since no driver", [](Survey& s) { s.why_no_gpu = "no driver"; }},
      {"hold 30.00 GiB", [](Survey& s) { s.machine.device_bytes = 50 * kGiB; }},
      {"ulimit -l",
       [](Survey& s) {
         s.pinning = Pinning{4 * kGiB, kGiB};
       }},
      {"4 of its 16 PCIe lanes",
       [](Survey& s) {
         s.links = {PciLink{"", 4, 16}};
       }},
      {"only 6.0 GB/s", [](Survey& s) { s.machine.rates.upload_bytes = 6e9; }},
      {"Python", [](Survey& s) { s.has_python = false; }},
      {"cgroup allows 8.00 GiB", [](Survey& s) { s.host.cgroup = CgroupMemoryLimit{8 * kGiB}; }},
      {"2 of 64 CPUs", [](Survey& s) { s.cpus = 2; }},
      {"AVX2", [](Survey& s) { s.vector_unit = VectorUnit::kPortable; }},
      {"Huge pages", [](Survey& s) { s.host.huge_pages = "never"; }},
      {"/runs has room for one checkpoint of 1.0 billion", [](Survey& s) { s.disks[0].free_bytes = 12'000'000'000; }},
  };
  for (const auto& [words, spoil] : faults) {
    Survey survey = healthy();
    spoil(survey);
    EXPECT_THAT(advice_for(survey), ElementsAre(HasSubstr(words), _));
  }
}

}  // namespace
}  // namespace spillway
