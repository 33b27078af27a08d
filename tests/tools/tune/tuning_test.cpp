#include "tools/tune/tuning.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "runtime/base/units.h"
#include "tests/support/files.h"

namespace spillway {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// Four layers of a 7B model, whose state is 15 GB, on a GPU too small for that.
class Tune : public ::testing::Test {
 protected:
  Tune() {
    test::write_file(folder_ / "config.json",
                     R"({"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000,
                         "num_hidden_layers": 4, "num_attention_heads": 32, "max_position_embeddings": 4096})");
  }

  Blueprint blueprint() const {
    return {options_, Blueprint::Purpose::kPlan, [](const std::string&) {}};
  }

  test::ScratchFolder folder_;
  Settings options_{.model = folder_.path(), .batch = 2, .machine = "h100", .gpu_memory = 8 * kGiB};
};

TEST_F(Tune, RanksWhatFitsAndComesNearAnExhaustiveSearch) {
  const Blueprint planned = blueprint();
  const PlacementProblem problem = planned.problem();
  const Sweep sweep = sweep_fractions(problem, {});
  ASSERT_GT(sweep.ranked.size(), 10);
  EXPECT_LT(sweep.fitted, sweep.tried);
  EXPECT_TRUE(std::ranges::is_sorted(sweep.ranked, {}, &Candidate::predicted_seconds));
  for (const Candidate& candidate : sweep.ranked) EXPECT_TRUE(candidate.footprint.fits(problem.budget));

  for (int point = 0; point < 21 * 11 * 3; ++point) {
    const std::div_t rest = std::div(point / 3, 21);
    const Fractions fractions{point % 3 / 2.0, rest.rem / 20.0, rest.quot / 10.0};
    if (const auto placement = StaticPolicy(fractions, {}).fastest_that_fits(problem)) {
      EXPECT_LE(sweep.ranked[0].predicted_seconds, 1.02 * Draft(problem, *placement).step_seconds())
          << fractions.flags();
    }
  }
}

TEST_F(Tune, FindsWhatLiesBetweenTheCoarseGridsPoints) {
  const Blueprint planned = blueprint();
  PlacementProblem problem = planned.problem();
  const FixedChoices fixed{.micro_batch = 1, .recompute = Recompute::kAll, .keep_gathered = true};
  const Placement narrow =
      StaticPolicy({0, 0.35, 0}, fixed).place(problem.workload, 1, static_cast<int>(Recompute::kAll));
  const Footprint need = Draft(problem, narrow).footprint();
  problem.budget = {need.device, need.host};
  const Sweep sweep = sweep_fractions(problem, fixed);
  ASSERT_FALSE(sweep.ranked.empty());
  const Fractions best = sweep.ranked[0].fractions.value_or(Fractions{});
  EXPECT_NEAR(best.offload_optim, 0.35, 0.03);
  EXPECT_EQ(best.offload_param, 0) << "it has no effect with --keep-gathered";
}

TEST_F(Tune, HoldsTheFractionsThatAreGiven) {
  options_.offload_param_frac = 0.333;
  const Tuning tuning = tune(blueprint());
  ASSERT_GT(tuning.sweep.ranked.size(), 1);
  for (const Candidate& candidate : tuning.sweep.ranked) {
    EXPECT_EQ(candidate.fractions.value_or(Fractions{}).offload_param, 0.333);
  }
}

TEST_F(Tune, OffersAutoWhereNoFractionsFit) {
  options_.offload_optim_frac = 0;
  const Tuning tuning = tune(blueprint());
  EXPECT_THAT(tuning_text(tuning, 10), HasSubstr("No fractions fit"));
  EXPECT_THAT(tuning_json(tuning), HasSubstr("\"static\": []"));
  EXPECT_THAT(tuning_plot(tuning), HasSubstr("--placement auto"));
}

TEST_F(Tune, ShowsZeroTwoAgainstZeroThree) {
  options_.nproc = 2;
  options_.gpu_memory = 80 * kGiB;
  options_.offload_optim_frac = options_.offload_param_frac = 0;
  const Tuning tuning = tune(blueprint());
  ASSERT_EQ(tuning.by_shard.size(), 9);
  const Candidate& gathered = tuning.by_shard.front();
  const Candidate& sharded = tuning.by_shard.back();
  EXPECT_GT(gathered.footprint.device, sharded.footprint.device + 256 * kMiB);
  EXPECT_LE(gathered.predicted_seconds, sharded.predicted_seconds);
  EXPECT_EQ(gathered.placement.micro_batch, sharded.placement.micro_batch);
  for (const std::string& report : {tuning_text(tuning, 10), tuning_plot(tuning)}) {
    EXPECT_THAT(report, ::testing::AllOf(HasSubstr("ZeRO-2"), HasSubstr("ZeRO-3")));
  }
  EXPECT_THAT(tuning_plot(tuning), Not(::testing::ContainsRegex("nan|inf|c[xy]=\"-")));

  options_.nproc = 1;
  EXPECT_TRUE(tune(blueprint()).by_shard.empty()) << "no weight is sharded or offloaded";
}

TEST_F(Tune, ThePlotHasEverySettingAndKeepsNamesAsText) {
  Tuning tuning = tune(blueprint());
  tuning.model = "a<b>&c\x01";
  const std::string plot = tuning_plot(tuning);
  EXPECT_THAT(plot, HasSubstr("a&#60;b&#62;&#38;c\\u0001</text>"));
  EXPECT_THAT(plot, Not(::testing::ContainsRegex("nan|inf|c[xy]=\"-")));
  for (const Candidate& candidate : tuning.sweep.ranked) {
    EXPECT_THAT(plot, HasSubstr(candidate.fractions.value_or(Fractions{}).flags() + "&#10;"));
  }
}

}  // namespace
}  // namespace spillway
