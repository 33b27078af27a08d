// What the automatic policy makes of many micro-batches, of the CPU's update, of a frozen base and of one long row.

#include <gmock/gmock.h>

#include <algorithm>

#include "placement/policy/auto_policy.h"
#include "placement/policy/solver.h"
#include "placement/trace/usage.h"
#include "runtime/base/units.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

Recipe model(int batch, int64_t sequence_length) {
  Recipe recipe = Recipe{}.with(StateFormat{DType::kBf16, DType::kFp32});
  recipe.config = {.vocabulary = 8000,
                   .hidden = 2048,
                   .intermediate = 8192,
                   .layers = 6,
                   .heads = 16,
                   .kv_heads = 4,
                   .head_size = 128};
  recipe.config.rope_frequencies.resize(64);
  recipe.graph.device = reference_machine().abilities();
  recipe.deterministic = false;
  recipe.step = {.batch = batch, .sequence_length = sequence_length};
  return recipe;
}

Plan plan_of(const Recipe& recipe, const FixedChoices& fixed, const Budget& budget) {
  const auto step = recipe.make_step();
  const PlacementProblem problem{*step, reference_machine(), budget};
  Plan plan = make_plan(problem, AutoPolicy(fixed).choose(problem));
  EXPECT_TRUE(plan.footprint.fits(budget));
  return plan;
}

TEST(LayerMajor, IsChosenWhereWeightsAndGradientsMustMove) {
  const Plan apart = plan_of(model(16, 512), {.micro_batch = 1, .together = 1}, {2 * kGiB});
  const Plan together = plan_of(model(16, 512), {.micro_batch = 1}, {2 * kGiB});
  EXPECT_GE(together.placement.order.together, 4);
  EXPECT_LT(together.step_seconds, apart.step_seconds / 2);
  EXPECT_LT(moved_bytes(together, kUploadStream), moved_bytes(apart, kUploadStream) / 2);
  EXPECT_EQ(plan_of(model(16, 512), {.micro_batch = 1}, {}).placement.order.together, 1);
}

TEST(LayerMajor, IsNotChosenWhereItWouldChangeBits) {
  Recipe tied = model(16, 512);
  tied.config.tied_embeddings = true;
  EXPECT_EQ(plan_of(tied, {.micro_batch = 1}, {2 * kGiB}).placement.order.together, 1);
}

TEST(UpdateInHalves, IsChosenOnlyWhereTheCpuGainsByIt) {
  Recipe recipe = model(4, 2048).with(StateFormat{DType::kBf16, DType::kBf16});
  recipe.config.layers = 16;
  const auto step = recipe.make_step();
  std::vector<double> seconds;
  for (const double speedup : {1.0, 1.4}) {
    PlacementProblem problem{*step, reference_machine(), {5 * kGiB}};
    problem.machine.rates.weights_only_speedup = speedup;
    const Plan plan = make_plan(problem, AutoPolicy().choose(problem));
    EXPECT_EQ(std::ranges::count(plan.placement.slices, UpdatePath::kHostInHalves) > 0, speedup > 1);
    seconds.push_back(plan.step_seconds);
  }
  EXPECT_LT(seconds[1], 0.97 * seconds[0]);
}

TEST(LaterUpdates, AreChosenWhereTheBackwardPassIsTooShortForTheCpuAndTheLink) {
  Recipe recipe = model(2, 2048).with(StateFormat{DType::kBf16, DType::kBf16, false, Moments::kInt8});
  recipe.config.layers = 24;
  recipe.step.max_grad_norm = 0;
  const auto step = recipe.make_step();
  const PlacementProblem problem{*step, reference_machine(), {3584 * kMiB}};
  Placement placement = AutoPolicy().choose(problem);
  ASSERT_GT(std::ranges::count(placement.slices, UpdatePath::kHostLater), 0);
  const double seconds = Draft(problem, placement).expected_seconds();
  std::ranges::replace(placement.slices, UpdatePath::kHostLater, UpdatePath::kHost);
  EXPECT_LT(seconds, 0.97 * Draft(problem, placement).expected_seconds());
}

// Where products are slow beside the link, as on a GeForce card, it pays to send activations away and recompute less.
TEST(FrozenBase, GetsAPlanThatNoPlainSettingBeats) {
  Recipe recipe = model(4, 2048).with(StateFormat{DType::kBf16, DType::kBf16});
  recipe.config.layers = 24;
  recipe.config.lora = {.rank = 8, .alpha = 16};
  recipe.graph.is_frozen = [](const std::string& name) { return !is_adapter(name); };
  const auto step = recipe.make_step();
  for (const int64_t mebibytes : {2048, 2560, 3072}) {
    PlacementProblem problem{*step, reference_machine(), {mebibytes * kMiB}};
    problem.machine.rates.product_flops /= 4;
    const double seconds = make_plan(problem, AutoPolicy().choose(problem)).step_seconds;
    const Solver solver(problem, false);
    double plain = INFINITY;
    for (const int size : {1, 2, 4}) {
      for (const double level : {0, 1, 2, 3, 4}) {
        for (const double offload : {0, 1}) {
          plain = std::min(plain, solver.solve({size, 6, level, offload, 1.5, 0, 1}).seconds);
        }
      }
    }
    ASSERT_LT(plain, INFINITY) << mebibytes;
    EXPECT_LE(seconds, plain) << mebibytes;
  }
}

TEST(LongRow, NeedsLessThanItsMlpWouldWhole) {
  constexpr int64_t kTokens = 131072;
  const auto step = model(1, kTokens).make_step();
  const PlacementProblem problem{*step, reference_machine()};
  Placement placement = statically({}, 1, {.recompute = Recompute::kAll})(*step);
  const int64_t sliced = Draft(problem, placement).footprint().device;
  for (ActivationPlan& block : placement.blocks) block.slice_tokens = 0;
  EXPECT_LT(sliced, Draft(problem, placement).footprint().device - kTokens * 8192 * 2);
}

}  // namespace
}  // namespace spillway::test
