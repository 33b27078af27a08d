// Plans that use the disk, at the size of real models.

#include <gmock/gmock.h>

#include <numeric>
#include <regex>

#include "placement/policy/auto_policy.h"
#include "placement/trace/usage.h"
#include "runtime/base/units.h"
#include "runtime/io/spill_file.h"
#include "tests/support/offered_budgets.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using testing::HasSubstr;

// 0.44 billion parameters, which with their gradients and state take 5.7 GiB.
Recipe model() {
  Recipe recipe = Recipe{}.with(StateFormat{DType::kBf16, DType::kBf16});
  recipe.config = {.vocabulary = 32000,
                   .hidden = 2048,
                   .intermediate = 5632,
                   .layers = 6,
                   .heads = 16,
                   .kv_heads = 16,
                   .head_size = 128};
  recipe.config.rope_frequencies.resize(64);
  recipe.step = {.batch = 2, .sequence_length = 1024};
  return recipe;
}

class DiskPlans : public testing::Test {
 protected:
  PlacementProblem within(Budget budget) const { return {*step_, reference_machine(), budget}; }
  Plan plan(Budget budget) const {
    Plan result = make_plan(within(budget), AutoPolicy().choose(within(budget)));
    EXPECT_TRUE(result.footprint.fits(budget));
    return result;
  }
  std::string refusal(Budget budget) const {
    try {
      plan(budget);
      return "";
    } catch (const Refusal& refusal) {
      return refusal.what();
    }
  }

  static constexpr Budget kTight{.device = 3 * kGiB, .host = 2 * kGiB, .disk = INT64_MAX};
  std::unique_ptr<TrainingStep> step_ = model().make_step();
};

TEST_F(DiskPlans, OnlyWhatFitsNowhereElseGoesThere) {
  EXPECT_EQ(plan({.device = 3 * kGiB, .host = 8 * kGiB, .disk = INT64_MAX}).footprint.disk, 0);
  const Plan tight = plan(kTight);
  const Plan wider = plan({.device = 3 * kGiB, .host = 3 * kGiB, .disk = INT64_MAX});
  EXPECT_GT(wider.footprint.disk, 0);
  EXPECT_NEAR(static_cast<double>(tight.footprint.disk - wider.footprint.disk) / kGiB, 1, 0.3);
  EXPECT_GT(wider.footprint.host, 0.9 * 3 * kGiB);
}

TEST_F(DiskPlans, TheDiskIsNeverIdleWhileTheStepWaitsForIt) {
  const Plan tight = plan(kTight);
  const auto moved = static_cast<double>(moved_bytes(tight, kDiskReadStream) + moved_bytes(tight, kDiskWriteStream));
  const std::array<double, kStreams> stalls = stall_seconds(tight);
  EXPECT_GT(stalls[kDiskReadStream] + stalls[kDiskWriteStream], 0.9 * std::reduce(stalls.begin(), stalls.end()));
  EXPECT_GT(moved / DiskRates{}.read_bytes, 0.95 * std::reduce(stalls.begin(), stalls.end()));
  // Each byte of state is read once and written once.
  EXPECT_NEAR(moved / static_cast<double>(tight.footprint.disk), 2, 0.01);
}

TEST_F(DiskPlans, EveryCopyCanGoDirectly) {
  for (const Plan& each : {plan(kTight), make_plan(within({}), statically({1, 1, 1, 1})(*step_))}) {
    for (const Instruction& copy : each.schedule.instructions) {
      if (copy.stream != kDiskReadStream && copy.stream != kDiskWriteStream) continue;
      ASSERT_EQ(copy.from % kDiskBlock, copy.to % kDiskBlock);
    }
  }
}

TEST_F(DiskPlans, FrozenWeightsAreNeverWritten) {
  Recipe recipe = model();
  recipe.graph.is_frozen = [](const std::string& name) { return name.find("norm") == std::string::npos; };
  step_ = recipe.make_step();
  const Plan tight = plan({.device = 3 * kGiB / 2, .host = kGiB, .disk = INT64_MAX});
  EXPECT_GT(moved_bytes(tight, kDiskReadStream), 0);
  EXPECT_EQ(moved_bytes(tight, kDiskWriteStream), 0);
}

TEST_F(DiskPlans, RefusalsNameBudgetsThatWork) {
  Budget budget = kTight;
  budget.disk = kMiB;
  const std::string too_small = refusal(budget);
  std::smatch need;
  ASSERT_TRUE(std::regex_search(too_small, need, std::regex(R"(\((\d+) bytes\) of disk)"))) << too_small;
  budget.disk = std::stoll(need[1]);
  EXPECT_EQ(refusal(budget), "");
  budget.disk = AutoPolicy().enough_disk(within(kTight)).value();
  EXPECT_EQ(refusal(budget), "");

  budget = {.device = 3 * kGiB, .host = 700 * kMiB, .disk = INT64_MAX};
  EXPECT_EQ(AutoPolicy().enough_disk(within(budget)), std::nullopt);
  const std::vector<Budget> offered = budgets_offered(refusal(budget), budget);
  ASSERT_FALSE(offered.empty());
  EXPECT_LT(offered[0].host, kGiB);
  EXPECT_EQ(refusal(offered[0]), "");
}

TEST_F(DiskPlans, OneMemoryForBothSidesIsRelievedToo) {
  EXPECT_GT(plan({5 * kGiB, 5 * kGiB, 5 * kGiB, INT64_MAX}).footprint.disk, 0);
}

TEST_F(DiskPlans, TheStaticFractionIsOfTheOffloadedBytes) {
  const auto disk_at = [&](double fraction) {
    return static_cast<double>(Draft(within({}), statically({1, 1, 1, fraction})(*step_)).footprint().disk);
  };
  EXPECT_EQ(disk_at(0), 0);
  EXPECT_NEAR(disk_at(1) / kGiB, 5.73, 0.02);
  EXPECT_NEAR(disk_at(0.5) / disk_at(1), 0.5, 0.05);
  EXPECT_THAT(
      [&] {
        StaticPolicy({1, 1, 1}, {}).choose(within(kTight));
      },
      testing::ThrowsMessage<Refusal>(HasSubstr("--offload-disk-frac")));
}

}  // namespace
}  // namespace spillway::test
