#include "placement/trace/tracer.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "tests/support/training.h"

namespace spillway {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::Pair;

class NamedOp final : public Op {
 public:
  explicit NamedOp(std::string_view name) : name_(name) {}
  std::string_view name() const override { return name_; }
  void run(const Launch& /*launch*/) const override {}

 private:
  std::string_view name_;
};

// In whole seconds, so that every figure can be worked out by hand:
//
//   time      0  1  2  3  4  5  6  7  8  9  10 11
//   host      [0: update  ]
//   upload    [1   ]      [2]
//   compute         [3]      [4      ]
//   download                          [5      ]
class HandMadeStep : public ::testing::Test {
 protected:
  HandMadeStep() {
    Program& program = plan_.schedule.program;
    const BufferId first = program.add({"first", BufferKind::kWeight, 100});
    const BufferId second = program.add({"second", BufferKind::kWeight, 200});
    const BufferId gradient = program.add({"second", BufferKind::kGradient, 40});
    const BufferId hidden = program.add({"hidden", BufferKind::kActivation, 7});
    const BufferId state = program.add({"first", BufferKind::kState, 1000});
    program.tasks = {{.op = &update_}, {.op = &linear_, .cost = {.product_flops = 8}}};
    program.sections = {{0, 1, 2}};
    add({.stream = kHostStream, .task = 0}, {0, 4});
    add({.stream = kUploadStream, .buffer = first, .bytes = 100}, {0, 2});
    add({.stream = kUploadStream, .buffer = second, .bytes = 200}, {4, 5}, 0);
    add({.task = 1}, {2, 3}, 1);
    add({.task = 1}, {5, 8}, 2);
    add({.stream = kDownloadStream, .buffer = gradient, .bytes = 40}, {8, 11}, 4);
    plan_.schedule.section_starts = {0, 6};
    plan_.section_seconds = {11};
    plan_.step_seconds = 11.5;
    plan_.holdings = {{first, Space::kDevice, 100, false, 1, 3},   {second, Space::kDevice, 200, false, 2, 4},
                      {gradient, Space::kDevice, 40, false, 4, 5}, {hidden, Space::kDevice, 7, false, 3, 4},
                      {state, Space::kHost, 1000, true},           {gradient, Space::kHost, 40, false, 5, 0}};
  }

  void add(Instruction instruction, Span span, int awaited = -1) {
    if (awaited >= 0) instruction.waits[plan_.schedule.instructions[awaited].stream] = awaited;
    plan_.schedule.instructions.push_back(instruction);
    plan_.predicted.push_back(span);
  }

  static std::vector<std::pair<double, int64_t>> totals(const std::vector<MemorySample>& samples) {
    std::vector<std::pair<double, int64_t>> totals;
    totals.reserve(samples.size());
    for (const MemorySample& sample : samples) totals.emplace_back(sample.time, sample.total());
    return totals;
  }

  NamedOp update_{"update"};
  NamedOp linear_{"linear"};
  Plan plan_;
  // The first upload is slow and so holds up the second, and each task is issued a second late.
  std::vector<Span> measured_ = {{0, 4}, {0, 6}, {6, 9}, {7, 8}, {10, 13}, {13, 14}};
};

TEST_F(HandMadeStep, EachStallNamesWhatItWaitedFor) {
  EXPECT_THAT(Timeline::predicted(plan_, 0).stalls(),
              ElementsAre(FieldsAre(FieldsAre(0, 2), 3, 1, -1, 1), FieldsAre(FieldsAre(3, 5), 4, 2, 0, 0),
                          FieldsAre(FieldsAre(8, 11), -1, 5, 4, 5)));
  const std::array<double, kStreams> by_stream = stall_seconds(plan_);
  EXPECT_THAT(std::span(by_stream).first(4), ElementsAre(0, 2, 3, 2));
}

TEST_F(HandMadeStep, MeasuredTimesDecideTheCause) {
  const Trace trace = trace_step(plan_, {{{0, measured_}}, 14.25});
  EXPECT_THAT(trace.step, FieldsAre(11.5, 14.25));
  EXPECT_THAT(trace.stalls, ElementsAre(FieldsAre(kUploadStream, "upload of weights", FieldsAre(2, 7)),
                                        FieldsAre(std::nullopt, kLaunchGaps, FieldsAre(0, 2)),
                                        FieldsAre(kDownloadStream, "download of gradients", FieldsAre(3, 1)),
                                        FieldsAre(std::nullopt, kBetweenMicroBatches, FieldsAre(0.5, 0.25)),
                                        FieldsAre(kHostStream, "update on the host", FieldsAre(2, 0))));
}

TEST_F(HandMadeStep, WorkIsTotalledByStreamAndName) {
  EXPECT_THAT(trace_step(plan_, {{{0, measured_}}, 14}).work,
              ElementsAre(FieldsAre(kComputeStream, "linear", false, 2, 0, 16, FieldsAre(4, 4)),
                          FieldsAre(kUploadStream, "weights", true, 2, 300, 0, FieldsAre(3, 9)),
                          FieldsAre(kDownloadStream, "gradients", true, 1, 40, 0, FieldsAre(3, 1)),
                          FieldsAre(kHostStream, "update", false, 1, 0, 0, FieldsAre(4, 4))));
}

TEST_F(HandMadeStep, MemoryFollowsTheTimes) {
  const Timeline timeline = Timeline::predicted(plan_, 0);
  EXPECT_THAT(totals(timeline.memory(Space::kDevice)),
              ElementsAre(Pair(0, 100), Pair(2, 107), Pair(3, 7), Pair(4, 207), Pair(5, 247), Pair(8, 40)));
  // The host's gradient is read by the update, and written again for the next step.
  EXPECT_THAT(totals(timeline.memory(Space::kHost)), ElementsAre(Pair(0, 1040), Pair(4, 1000), Pair(8, 1040)));
  EXPECT_EQ(trace_step(plan_).peak(Space::kDevice).total(), 247);
  EXPECT_THAT(trace_step(plan_, {{{0, measured_}}, 14}).peak(Space::kDevice), FieldsAre(7, BytesByKind{300, 0, 0, 7}));
}

TEST_F(HandMadeStep, ListsEachChunksMoves) {
  EXPECT_THAT(trace_step(plan_).chunks,
              ElementsAre(FieldsAre("first", ElementsAre(1)), FieldsAre("second", ElementsAre(2, 5))));
}

TEST_F(HandMadeStep, RepeatedMicroBatchesAreSummedAndShownByTheMedian) {
  std::vector<Span> slowest = measured_;
  slowest.back().end = 100;
  const Trace trace = trace_step(plan_, {{{0, slowest}, {0, plan_.predicted}, {0, measured_}}, 125});
  ASSERT_EQ(trace.sections.size(), 1);
  EXPECT_EQ(trace.sections[0].count, 3);
  EXPECT_EQ(trace.sections[0].shown, 2);
  EXPECT_EQ(trace.sections[0].actual().seconds(), 14);
  EXPECT_THAT(trace.step, FieldsAre(34.5, 125));
  EXPECT_THAT(trace.stalls[0], FieldsAre(kDownloadStream, "download of gradients", FieldsAre(9, 87 + 3 + 1)));
}

TEST_F(HandMadeStep, RefusesTimesOfAnotherPlanAndNoTimes) {
  EXPECT_THROW(trace_step(plan_, {{{0, std::span(measured_).first(5)}}, 1}), Refusal);
  EXPECT_THROW(trace_step(plan_, {{{1, measured_}}, 1}), Refusal);
  EXPECT_THROW(trace_step(plan_, {}), Refusal);
}

void expect_consistent(const Plan& plan, const Trace& trace, double Seconds::*side) {
  double covered = 0;
  for (const WorkTotal& total : trace.work) covered += total.stream == kComputeStream ? total.seconds.*side : 0;
  for (const StallTotal& total : trace.stalls) covered += total.seconds.*side;
  EXPECT_NEAR(covered, trace.step.*side, 1e-9);
  for (const Space space : {Space::kDevice, Space::kHost}) {
    EXPECT_GT(trace.peak(space).total(), 0);
    EXPECT_LE(trace.peak(space).total(), plan.schedule.bytes_in(space));
  }
}

// The streams pause at random here, so holdings overlap in time in ways that the simulator never sees.
TEST(Tracer, RealStepsAddUpAndStayWithinThePlansMemory) {
  const test::Rows rows = test::Rows::random({24, 24, 24, 24, 24}, 1);
  for (uint64_t seed = 1; seed <= 8; ++seed) {
    SCOPED_TRACE(seed);
    test::Recipe recipe = test::Recipe().with(test::at_random(seed, seed % 2 == 0 ? 5 : 1));
    recipe.step.batch = 5;
    recipe.session.executor.timed = true;
    test::Training training(recipe);
    training->step(rows.unpacked());
    training->step(rows.unpacked());
    MeasuredStep measured;
    for (const SectionTimes& times : training->last_times())
      measured.micro_batches.push_back({times.section, times.spans});

    const Plan& plan = training->plan();
    const Trace trace = trace_step(plan, measured);
    EXPECT_EQ(trace.sections.size(), seed % 2 == 0 ? 1 : 3);
    EXPECT_NEAR(trace.step.predicted, plan.step_seconds, 1e-9);
    expect_consistent(plan, trace, &Seconds::measured);
    expect_consistent(plan, trace_step(plan), &Seconds::predicted);
  }
}

}  // namespace
}  // namespace spillway
