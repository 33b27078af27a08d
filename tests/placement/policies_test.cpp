// Policies at the size of real models. Planning allocates nothing.

#include <gmock/gmock.h>

#include <algorithm>
#include <regex>

#include "placement/policy/auto_policy.h"
#include "placement/policy/search.h"
#include "placement/trace/usage.h"
#include "runtime/base/units.h"
#include "tests/support/offered_budgets.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// 0.67 billion parameters, which with their gradients and state take 8.7 GiB.
Recipe large() {
  Recipe recipe = Recipe{}.with(StateFormat{DType::kBf16, DType::kBf16});
  recipe.config = {.vocabulary = 64000,
                   .hidden = 2048,
                   .intermediate = 5632,
                   .layers = 8,
                   .heads = 16,
                   .kv_heads = 16,
                   .head_size = 128};
  recipe.config.rope_frequencies.resize(64);
  recipe.step = {.batch = 4, .sequence_length = 2048};
  return recipe;
}

Recipe llama_7b() {
  Recipe recipe = large();
  recipe.config.vocabulary = 32000;
  recipe.config.hidden = 4096;
  recipe.config.intermediate = 11008;
  recipe.config.layers = recipe.config.heads = recipe.config.kv_heads = 32;
  return recipe;
}

// Many micro-batches, whose gradients are summed in fp32.
Recipe accumulating_7b() {
  Recipe recipe = llama_7b().with(StateFormat{DType::kBf16, DType::kFp32});
  recipe.step = {.batch = 512, .sequence_length = 1024};
  return recipe;
}

Machine with_link(double times_the_reference) {
  Machine machine = reference_machine();
  for (const auto rate :
       {&Rates::upload_bytes, &Rates::download_bytes, &Rates::duplex_bytes, &Rates::contended_duplex_bytes}) {
    machine.rates.*rate *= times_the_reference;
  }
  return machine;
}

std::string refusal_of(const PlacementPolicy& policy, const PlacementProblem& problem) {
  try {
    policy.choose(problem);
    return "";
  } catch (const Refusal& refusal) {
    return refusal.what();
  }
}

class Policies : public ::testing::Test {
 protected:
  PlacementProblem within(Budget budget) const { return {*step_, reference_machine(), budget}; }
  Plan plan(const PlacementPolicy& policy, Budget budget = {}) const {
    Plan result = make_plan(within(budget), policy.choose(within(budget)));
    EXPECT_TRUE(result.footprint.fits(budget));
    return result;
  }

  std::unique_ptr<TrainingStep> step_ = large().make_step();
};

// Bytes of one kind of buffer in a program.
struct Tally {
  Tally(const Program& program, BufferKind kind) {
    for (const Buffer& buffer : program.buffers) {
      if (buffer.kind != kind) continue;
      const auto bytes = static_cast<double>(buffer.bytes);
      all += bytes;
      on_host += buffer.home == Space::kHost ? bytes : 0;
      released += buffer.home == Space::kHost && !buffer.retained ? bytes : 0;
      largest = std::max(largest, bytes);
    }
  }

  double all = 0, on_host = 0, released = 0, largest = 0;
};

TEST_F(Policies, EachStaticFractionHoldsToWithinOneChunkInAnyCombination) {
  Recipe frozen = large();
  frozen.graph.is_frozen = [](const std::string& name) { return name.find("up_proj") != name.npos; };
  frozen.step.chunk_size = 5000000;
  for (const auto& step : {large().make_step(), frozen.make_step()}) {
    for (const double shard : {0.0, 0.4, 1.0}) {
      for (const double optim : {0.0, 0.05, 0.5, 0.95, 1.0}) {
        for (const double param : {0.0, 0.3, 0.75, 1.0}) {
          const Fractions fractions{shard, optim, param};
          SCOPED_TRACE(fractions.flags());
          const Program program = step->program(statically(fractions, 4)(*step));
          const Tally state(program, BufferKind::kState);
          const Tally weights(program, BufferKind::kWeight);
          const auto slack = [](double share, const Tally& tally) {
            return share == 0 || share == 1 ? 0 : tally.largest;
          };
          EXPECT_NEAR(state.on_host, optim * state.all, slack(optim, state));
          EXPECT_NEAR(weights.on_host, param * weights.all, slack(param, weights));
          EXPECT_NEAR(weights.released, shard * weights.on_host, slack(shard, weights));
        }
      }
    }
  }
}

TEST_F(Policies, EveryByteHasOneHome) {
  const FixedChoices fixed{.micro_batch = 1, .recompute = Recompute::kAll};
  double parameters = 0;
  for (const Parameter& parameter : step_->graph().parameters())
    parameters += static_cast<double>(parameter.elements());
  EXPECT_LT(plan(StaticPolicy({}, fixed)).schedule.bytes_in(Space::kHost), kMiB);
  const Plan offloaded = plan(StaticPolicy({1, 1, 1}, fixed));
  EXPECT_NEAR(static_cast<double>(offloaded.schedule.bytes_in(Space::kHost)) / parameters, 14, 0.01);
  EXPECT_LT(static_cast<double>(offloaded.schedule.bytes_in(Space::kDevice)) / parameters, 2);
}

TEST_F(Policies, RetainedWeightsCrossTheLinkOnceAStepAndReleasedOnesUpToTwice) {
  const auto uploads = [&](double shard, bool keep_gathered) {
    const Plan result = plan(StaticPolicy({shard, 1, 1}, {.micro_batch = 4, .keep_gathered = keep_gathered}));
    const Tally weights(result.schedule.program, BufferKind::kWeight);
    EXPECT_EQ(weights.on_host, keep_gathered ? 0 : weights.all);
    return static_cast<double>(moved_bytes(result, kUploadStream)) / weights.all;
  };
  EXPECT_NEAR(uploads(0, false), 1, 0.001);
  EXPECT_NEAR(uploads(1, true), 1, 0.001);
  EXPECT_THAT(uploads(1, false), ::testing::AllOf(::testing::Gt(1.4), ::testing::Lt(2)));
}

TEST_F(Policies, EachLevelOfRecomputationTradesTimeForMemory) {
  std::optional<Plan> before;
  for (int level = 0; level <= static_cast<int>(Recompute::kAll); ++level) {
    Plan now = plan(StaticPolicy({1, 1, 1}, {.micro_batch = 4, .recompute = static_cast<Recompute>(level)}));
    if (before) {
      EXPECT_LT(now.footprint.device, before->footprint.device) << level;
      EXPECT_GT(busy_seconds(now)[kComputeStream], busy_seconds(*before)[kComputeStream]) << level;
    }
    before = std::move(now);
  }
}

TEST_F(Policies, AStaticRefusalSuggestsFlagsThatFit) {
  const std::regex flags(R"(--offload-optim-frac (\S+) --offload-param-frac (\S+) --shard-param-frac ([\d.]+))");
  const FixedChoices fixed{.micro_batch = 4, .recompute = Recompute::kNone};
  int with_other_choices = 0;
  for (const int64_t gib : {12, 9, 7, 3}) {
    const Budget budget{gib * kGiB};
    const std::string message = refusal_of(StaticPolicy({}, fixed), within(budget));
    EXPECT_THAT(message, HasSubstr("(--gpu-memory) is " + format_bytes(budget.device)));
    std::smatch found;
    ASSERT_TRUE(std::regex_search(message, found, flags)) << message;
    const bool others = message.find("--micro-batch 1 --recompute all --prefetch 0") != message.npos;
    with_other_choices += others ? 1 : 0;
    plan(StaticPolicy({std::stod(found[3]), std::stod(found[1]), std::stod(found[2])},
                      others ? FixedChoices{1, Recompute::kAll, 0} : fixed),
         budget);
  }
  EXPECT_THAT(with_other_choices, ::testing::AllOf(::testing::Gt(0), ::testing::Lt(4)));
  EXPECT_THAT(refusal_of(StaticPolicy({}, fixed), within({kGiB})), HasSubstr("No fractions fit"));
  EXPECT_THROW(StaticPolicy({0, 1.5, 0}, {}), Refusal);
  EXPECT_THROW(StaticPolicy({NAN, 0, 0}, {}), Refusal);
}

TEST_F(Policies, AnAutomaticRefusalNamesBudgetsThatFit) {
  for (const auto& [budget, ways] :
       {std::pair(Budget{kGiB}, 1), {Budget{3 * kGiB, 4 * kGiB}, 2}, {Budget{kGiB, kGiB / 2}, 1}}) {
    const std::string message = refusal_of(AutoPolicy(), within(budget));
    const std::vector<Budget> offered = budgets_offered(message, budget);
    EXPECT_EQ(std::ssize(offered), ways) << message;
    for (const Budget& other : offered) plan(AutoPolicy(), other);
  }
}

TEST_F(Policies, NoBudgetIsOfferedWhereTheMachinesOneMemoryIsTooSmall) {
  const std::string message = refusal_of(AutoPolicy(), within({8 * kGiB, 8 * kGiB, 8 * kGiB}));
  EXPECT_THAT(message, HasSubstr("of memory in all, but the machine has 8.00 GiB"));
  EXPECT_THAT(message, ::testing::Not(HasSubstr("-memory")));
}

// The search shares no placements with those that a refusal looks at.
TEST_F(Policies, TheSearchFindsNothingInATwentiethLessThanARefusalAsksFor) {
  Recipe unclipped = large();
  unclipped.step.max_grad_norm = 0;
  Recipe one_long_row = large();
  one_long_row.config.layers = 28;
  one_long_row.step = {.batch = 1, .sequence_length = 32768};
  for (const auto& [recipe, budget] : {std::pair(large(), Budget{3 * kGiB, 3 * kGiB}),
                                       {large(), Budget{6 * kGiB, 2 * kGiB}},
                                       {unclipped, Budget{3 * kGiB, 3 * kGiB}},
                                       {one_long_row, Budget{10 * kGiB, 4 * kGiB}}}) {
    step_ = recipe.make_step();
    const std::string message = refusal_of(AutoPolicy(), within(budget));
    ASSERT_THAT(message, HasSubstr("on this GPU with --host-memory"));
    for (Budget less : budgets_offered(message, budget)) {
      EXPECT_TRUE(AutoPolicy().surely_fits(within(less))) << message;
      int64_t& asked = less.host != budget.host ? less.host : less.device;
      asked -= asked / 20;
      EXPECT_FALSE(search_knobs(within(less), {}).has_value()) << message;
    }
  }
}

TEST_F(Policies, ARefusalAsksForNoGpuFarLargerThanTheMachines) {
  Machine small = reference_machine();
  small.device_bytes = 3 * kGiB;
  EXPECT_THAT(refusal_of(AutoPolicy(), {*step_, small, {3 * kGiB, 2 * kGiB}}),
              ::testing::AllOf(HasSubstr("with --host-memory"), ::testing::Not(HasSubstr("--gpu-memory"))));
}

TEST_F(Policies, TheLeastDeviceBudgetIsEnoughToTheByte) {
  for (const int64_t host : {64 * kGiB, 7 * kGiB}) {
    plan(AutoPolicy(), {AutoPolicy().least_footprint(within({.host = host})).device, host});
  }
}

TEST_F(Policies, WithRoomToSpareNothingIsOffloadedOrRecomputed) {
  const Plan result = plan(AutoPolicy(), {70 * kGiB});
  EXPECT_LT(moved_bytes(result, kUploadStream) + moved_bytes(result, kDownloadStream), kMiB);
  for (const ActivationPlan& block : result.placement.blocks) EXPECT_EQ(block.recompute, Recompute::kNone);
}

TEST_F(Policies, WithRoomToSpareAFixedRecomputationOffloadsNothing) {
  for (const Recompute level : {Recompute::kNone, Recompute::kAll}) {
    const Plan result = plan(AutoPolicy({.recompute = level}), {70 * kGiB});
    EXPECT_LT(moved_bytes(result, kDownloadStream), kMiB);
  }
}

TEST_F(Policies, ThePeakOfStateCountsCopiesAndNoActivations) {
  const auto homes = [](const Plan& plan) {
    double bytes = 0;
    for (const BufferKind kind : {BufferKind::kWeight, BufferKind::kGradient, BufferKind::kState}) {
      bytes += Tally(plan.schedule.program, kind).all;
    }
    return static_cast<int64_t>(bytes);
  };
  const Plan resident = plan(AutoPolicy(), {70 * kGiB});
  EXPECT_EQ(peak_state_bytes(resident), homes(resident));

  // Every home is on the host, so whatever the device holds of them is a copy.
  const Plan offloaded = plan(StaticPolicy({0, 1, 1}, {}));
  const auto weights = static_cast<int64_t>(Tally(offloaded.schedule.program, BufferKind::kWeight).all);
  EXPECT_GT(peak_state_bytes(offloaded), homes(offloaded));
  EXPECT_LT(peak_state_bytes(offloaded), homes(offloaded) + 2 * weights);
}

// The faster the link, the more state a search for speed alone would carry.
TEST_F(Policies, CopiesThatGainLittleAddAtMostHalfAByteAParameter) {
  step_ = llama_7b().make_step();
  for (const double faster : {1.0, 1.2, 1.4}) {
    const Machine machine = with_link(faster);
    const PlacementProblem problem{*step_, machine, {machine.device_bytes}};
    const Plan chosen = make_plan(problem, AutoPolicy().choose(problem));
    const double parameters = Tally(chosen.schedule.program, BufferKind::kWeight).all / 2;
    EXPECT_LE(static_cast<double>(peak_state_bytes(chosen)) / parameters, 14.5) << faster;
  }
}

TEST_F(Policies, APlanHoldsUpWhenBothDirectionsAreSlowerThanTheProbeSaid) {
  step_ = accumulating_7b().make_step();
  Machine actual = with_link(1.1);
  actual.rates.duplex_bytes = 28.6e9;
  Machine probed = actual;
  probed.rates.duplex_bytes = 45e9;
  const Budget budget{actual.device_bytes};
  const auto seconds_with_plan_for = [&](const Machine& machine) {
    return Draft({*step_, actual, budget}, AutoPolicy().choose({*step_, machine, budget})).step_seconds();
  };
  EXPECT_LT(seconds_with_plan_for(probed), 1.01 * seconds_with_plan_for(actual));
}

TEST_F(Policies, OverASlowLinkTheCpusGradientsAreSummedOnTheDevice) {
  step_ = accumulating_7b().make_step();
  const Machine machine = with_link(0.5);
  const PlacementProblem problem{*step_, machine, {machine.device_bytes}};
  const Plan chosen = make_plan(problem, AutoPolicy().choose(problem));
  const Program& program = chosen.schedule.program;
  EXPECT_GT(std::ranges::count(chosen.placement.slices, UpdatePath::kHost), 0);
  EXPECT_GT(program.micro_batches, 8);
  EXPECT_LT(static_cast<double>(moved_bytes(chosen, kDownloadStream)),
            Tally(program, BufferKind::kGradient).all + Tally(program, BufferKind::kState).all);
}

TEST_F(Policies, TensorSumsHideBehindWeightGradientsAndTheRestCountAsWaiting) {
  for (const bool splits_tokens : {false, true}) {
    Recipe recipe = large();
    recipe.graph.mesh = Mesh({.ranks = 4, .tensor = 4, .sequence_parallel = splits_tokens}, 0);
    step_ = recipe.make_step();
    const Plan in_turn = plan(StaticPolicy({}, {.micro_batch = 4, .prefetch = 0}));
    const Plan beside = plan(StaticPolicy({}, {.micro_batch = 4}));
    const double sums = busy_seconds(in_turn)[kLayerStream];
    EXPECT_GT(sums, 0.1 * in_turn.step_seconds);
    EXPECT_NEAR(stall_seconds(in_turn)[kLayerStream] / sums, 1, 1e-6);
    const double hidden = sums - stall_seconds(beside)[kLayerStream];
    EXPECT_GT(hidden, 0.15 * sums);
    EXPECT_NEAR((in_turn.step_seconds - beside.step_seconds) / hidden, 1, 0.01);

    const Plan tight =
        plan(StaticPolicy({}, {.micro_batch = 4, .recompute = Recompute::kNone}), {in_turn.footprint.device});
    EXPECT_EQ(tight.footprint.device, in_turn.footprint.device);
  }
}

TEST_F(Policies, AutoIsRepeatableAndNoSlowerThanAnyStaticPlacement) {
  for (const int64_t gib : {4, 7, 10}) {
    const Budget budget{gib * kGiB};
    const Plan chosen = plan(AutoPolicy(), budget);
    EXPECT_TRUE(to_text(plan(AutoPolicy(), budget).schedule) == to_text(chosen.schedule));
    int compared = 0;
    for (const Fractions& fractions : {Fractions{0, 0.25, 0}, {0, 0.5, 0}, {0, 0.75, 0}, {0, 1, 0}, {1, 1, 1}}) {
      const std::optional<Placement> other = StaticPolicy(fractions, {}).fastest_that_fits(within(budget));
      if (!other) continue;
      ++compared;
      EXPECT_LE(chosen.step_seconds, Draft(within(budget), *other).step_seconds())
          << gib << " GiB, " << fractions.flags();
    }
    EXPECT_GT(compared, 0);
  }
}

TEST_F(Policies, AFewMicroBatchesStandForAWholePipeline) {
  for (const auto& [stage, slots] : {std::pair(0, 10), {1, 8}, {3, 5}}) {
    Recipe recipe = large();
    recipe.graph.mesh = Mesh({.ranks = 4, .pipeline = 4}, stage);
    recipe.step.batch = 40;
    step_ = recipe.make_step();
    const Budget budget{5 * kGiB};
    const Plan chosen = plan(AutoPolicy({.micro_batch = 1}), budget);
    EXPECT_EQ(chosen.schedule.program.slots, 40);
    const Draft estimate = Draft::estimate(within(budget), chosen.placement);
    EXPECT_EQ(estimate.lowered().program.slots, slots);
    EXPECT_NEAR(estimate.step_seconds() / chosen.step_seconds, 1, 0.03) << stage;
    EXPECT_NEAR(static_cast<double>(estimate.footprint().device) / static_cast<double>(chosen.footprint.device), 1,
                0.02)
        << stage;
  }
}

TEST_F(Policies, AutoKeepsToTheChoicesThatAreFixed) {
  const Placement placement = plan(AutoPolicy({2, Recompute::kMlp, 1, true}), {6 * kGiB}).placement;
  EXPECT_EQ(placement.micro_batch, 2);
  EXPECT_EQ(placement.prefetch, 1);
  for (const ActivationPlan& block : placement.blocks) EXPECT_EQ(block.recompute, Recompute::kMlp);
  for (const ChunkPlacement& chunk : placement.chunks) EXPECT_EQ(chunk.weights, Space::kDevice);
}

// Streams the state of one more slice at a time until the step fits.
class StreamUntilItFits final : public PlacementPolicy {
 public:
  Placement choose(const PlacementProblem& problem) const override {
    const ChunkLayout& layout = problem.workload.layout();
    Placement placement{.chunks = std::vector<ChunkPlacement>(layout.chunks.size()),
                        .slices = std::vector(layout.slices.size(), UpdatePath::kResident),
                        .blocks = std::vector<ActivationPlan>(problem.workload.graph().blocks().size())};
    for (UpdatePath& path : placement.slices) {
      if (Draft(problem, placement).footprint().fits(problem.budget)) return placement;
      path = UpdatePath::kStreamed;
    }
    refuse("streaming is not enough");
  }
};

TEST_F(Policies, AUsersOwnPolicyPlansAndTrains) {
  const Recipe recipe;
  step_ = recipe.make_step();
  const Budget budget{plan(StreamUntilItFits()).footprint.device - 20000};
  EXPECT_GT(moved_bytes(plan(StreamUntilItFits(), budget), kDownloadStream), 20000);
  const Placer placer = [&](const Workload& workload) {
    return StreamUntilItFits().choose({workload, reference_machine(), budget});
  };
  EXPECT_EQ(first_difference(outcome(recipe.with(placer)), outcome(recipe)), "");
}

TEST_F(Policies, AnIncompletePlacementIsRefused) {
  Placement placement = statically({})(*step_);
  placement.slices.pop_back();
  EXPECT_THAT([&] { make_plan(within({}), placement); }, ThrowsMessage<Refusal>(HasSubstr("an entry for each")));
}

}  // namespace
}  // namespace spillway::test
