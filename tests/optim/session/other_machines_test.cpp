#include <gmock/gmock.h>

#include "optim/run/memory_meter.h"
#include "optim/session/blueprint.h"
#include "optim/session/machine_profile.h"
#include "placement/cost/rank_share.h"
#include "runtime/base/units.h"
#include "tests/support/backend_test.h"
#include "tests/support/files.h"
#include "tests/support/ranks.h"

namespace spillway::test {
namespace {

void ignore(const std::string& /*line*/) {}

TEST(OtherMachines, ADisplayKeepsSomeOfItsGpuUnlessTheUserGivesABudget) {
  DeviceInfo card{.is_gpu = true, .total_bytes = 24 * kGiB, .usable_bytes = 23 * kGiB};
  EXPECT_EQ(typical_machine(card, 60 * kGiB, 8).device_bytes, 23 * kGiB);
  card.drives_display = true;
  EXPECT_EQ(typical_machine(card, 60 * kGiB, 8).device_bytes, 22 * kGiB);
  EXPECT_EQ(typical_machine(card, 60 * kGiB, 8).host_bytes, 60 * kGiB);
  EXPECT_EQ(typical_machine(card, 60 * kGiB, 8, false).device_bytes, 23 * kGiB);
}

TEST(OtherMachines, OneMemoryIsCountedOnce) {
  const ScratchFolder folder;
  const DeviceInfo gb10{.name = "NVIDIA GB10",
                        .is_gpu = true,
                        .usable_bytes = 21 * kGiB,
                        .abilities = usual_abilities(121),
                        .memory = GpuMemory::kHosts};
  write_file(folder / "machine.json", machine_profile_text(typical_machine(gb10, 20 * kGiB, 20)));
  // Its state takes 24.5 GiB.
  write_file(folder / "config.json", R"({"model_type": "llama", "num_hidden_layers": 8})");
  const auto plan = [&](const std::string& machine, int64_t gib, std::optional<int64_t> gpu_memory = std::nullopt) {
    return Blueprint({.model = folder.path(),
                      .batch = 1,
                      .machine = machine,
                      .machine_memory = gib * kGiB,
                      .gpu_memory = gpu_memory},
                     Blueprint::Purpose::kPlan, ignore)
        .plan();
  };
  for (const std::string& machine : {(folder / "machine.json").string(), std::string("spark")}) {
    EXPECT_THAT([&] { plan(machine, 20); }, ::testing::ThrowsMessage<Refusal>(::testing::HasSubstr("memory in all")));
    EXPECT_THROW(plan(machine, 20, 19 * kGiB), Refusal);
    const Footprint footprint = plan(machine, 32).footprint;
    EXPECT_LE(footprint.device + footprint.host, 32 * kGiB);
  }
  EXPECT_NO_THROW(plan("gh200", 20));
}

TEST(RealRanks, ShareTheHostsRatesAsAPlanForThemDoes) {
  on_ranks(2, [](World& world) {
    const std::unique_ptr<Backend> backend = make_cpu_backend();
    setenv("SPILLWAY_CACHE", (std::filesystem::temp_directory_path() / "cache").c_str(), 1);
    const Rates share = rank_share(cpu_machine(2 * Topology().cpus(), kGiB), 2).rates;
    const Machine typical = this_machine(*backend, world, Probing::kNever, ignore);
    EXPECT_FALSE(typical.probed);
    EXPECT_EQ(typical.rates.host_update_bytes, share.host_update_bytes);
    EXPECT_EQ(typical.rates.duplex_bytes, share.duplex_bytes);

    const Machine measured = this_machine(*backend, world, Probing::kAlways, ignore);
    EXPECT_TRUE(measured.probed);
    on_any_rank(world, false);
    EXPECT_TRUE(this_machine(*backend, world, Probing::kNever, ignore).probed) << "it is cached";
  });
}

TEST(RealRanks, AreRefusedIfTheirLayoutsDiffer) {
  on_ranks(2, [](World& world) {
    const Settings settings{.model = fixture("models/llama"), .tp = 1 + world.rank(), .device = DeviceKind::kCpu};
    EXPECT_THAT([&] { Blueprint(settings, Blueprint::Purpose::kRun, ignore, &world); },
                ::testing::ThrowsMessage<Refusal>(::testing::HasSubstr("differs between the ranks")));
  });
}

class WarmGroups : public BackendTest {};
ON_EACH_BACKEND(WarmGroups);

// Whatever a layout's step sends, the memory for it was taken before the plan was made.
TEST_P(WarmGroups, LeaveNothingForTheFirstStepToAllocate) {
  on_ranks(4,
           [](World& world) {
             Settings settings{.model = fixture("models/mixtral"), .from_scratch = true, .seq_len = 16, .batch = 4};
             settings.pp = settings.ep = 2;
             settings.device = on_gpu() ? DeviceKind::kCuda : DeviceKind::kCpu;
             settings.gpu_memory = settings.host_memory = 2900 * kMiB;  // Too little to probe in.
             Blueprint blueprint(settings, Blueprint::Purpose::kRun, ignore, &world);
             ASSERT_TRUE(blueprint.machine().found_rank_reserve);
             const std::unique_ptr<Session> session = blueprint.make_session(blueprint.plan(), 1);
             EXPECT_EQ(session->bytes_sent(Group::kExpert), 0);
             session->state().load(Field::kWeight, *blueprint.open_weights().source);
             const std::vector<int32_t> ids(16, 3);
             session->step(std::vector(4, Sequence{{ids, ids}}));
             EXPECT_GT(session->bytes_sent(Group::kExpert), 0);
             EXPECT_LE(MemoryMeter(blueprint).device_peak(), session->plan().footprint.device);
           },
           {.on_gpu = on_gpu()});
}

}  // namespace
}  // namespace spillway::test
