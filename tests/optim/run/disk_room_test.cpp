// What a spill file leaves for the rest of a run, on its disk and in memory.

#include <gmock/gmock.h>

#include "optim/run/checkpointing.h"
#include "optim/session/disk_probe.h"
#include "runtime/base/units.h"
#include "runtime/io/free_disk.h"
#include "runtime/io/spill_file.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Blueprint spilling_to(const std::filesystem::path& folder, int64_t save_every = 1) {
  Settings settings{.model = fixture("models/llama"), .seq_len = 8, .batch = 2, .device = DeviceKind::kCpu};
  settings.offload_dir = folder;
  settings.offload_optim_frac = settings.offload_disk_frac = 1;
  settings.save_every = save_every;
  return {settings, Blueprint::Purpose::kPlan, [](const std::string&) {}};
}

TEST(DiskRoom, TheExportMustFitBesideTheSpillFileWithOrWithoutCheckpoints) {
  const ScratchFolder scratch;
  const std::optional<int64_t> free = free_disk_bytes(scratch.path());
  if (!free) GTEST_SKIP() << "this file system has no size";
  const RunFolder folder(scratch / "run", false);
  for (const int64_t save_every : {0, 1}) {
    const Blueprint blueprint = spilling_to(scratch / "spill", save_every);
    Plan plan = blueprint.plan();
    const auto check = [&] { check_disk_for_run(blueprint, plan, folder, 3, *free / 3 * 2, 0); };
    EXPECT_NO_THROW(check());
    plan.footprint.disk = *free / 3 * 2;
    EXPECT_THAT(check, ThrowsMessage<Refusal>(HasSubstr("of offloaded state"))) << save_every;
  }
}

TEST(DiskRoom, ASpillFileInMemoryLeavesLessForABackgroundSave) {
  if (!examine_disk("/dev/shm").is_memory) GTEST_SKIP() << "there is no tmpfs at /dev/shm";
  const Blueprint blueprint = spilling_to("/dev/shm");
  Plan plan = blueprint.plan();
  const int64_t spare = spare_host_bytes(blueprint, plan);
  plan.footprint.disk += kMiB;
  EXPECT_EQ(spare_host_bytes(blueprint, plan), spare - kMiB);
}

TEST(DiskRoom, ARunMeasuresTheDiskOnlyWithinItsBudgets) {
  EXPECT_TRUE(has_room_to_probe({.free_bytes = 10 * kGiB}, std::nullopt));
  EXPECT_TRUE(has_room_to_probe({.free_bytes = 10 * kGiB}, 3 * kGiB));
  EXPECT_TRUE(has_room_to_probe({.free_bytes = INT64_MAX}, 4 * kGiB));
  EXPECT_FALSE(has_room_to_probe({.free_bytes = 100 * kGiB}, 3 * kGiB));
  EXPECT_FALSE(has_room_to_probe({.free_bytes = 10 * kMiB}, std::nullopt));
  EXPECT_FALSE(has_room_to_probe({.free_bytes = 100 * kGiB, .is_memory = true}, std::nullopt));
}

}  // namespace
}  // namespace spillway::test
