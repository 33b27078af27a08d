#include "runtime/schedule/executor.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "runtime/host/host.h"
#include "tests/support/backend_test.h"
#include "tests/support/tiny_schedule.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Executors : public BackendTest {
 protected:
  void start(ExecutorOptions options = {}) {
    backend_ = make_backend(GetParam());
    arena_ = backend_->allocate(2 * TinySchedule::kBytes);
    pin_ = backend_->pin(pages_.data(), pages_.bytes());
    executor_.emplace(*backend_,
                      Executor::Setup{.bases = {arena_.get(), pages_.data()},
                                      .links = {backend_->make_stream(), backend_->make_stream()},
                                      .instructions = tiny_.schedule.instructions.size()},
                      options);
  }

  void run(Phases phases = kAllPhases, const std::function<void()>& meanwhile = {}) {
    executor_->run(tiny_.schedule, 0, phases, {}, meanwhile);
  }

  float weight() const { return reinterpret_cast<float*>(pages_.data())[TinySchedule::kCount - 1]; }
  float result() const { return reinterpret_cast<float*>(pages_.data())[2 * TinySchedule::kCount - 1]; }

  TinySchedule tiny_;
  Topology topology_;
  HostPages pages_{2 * TinySchedule::kBytes, topology_};
  std::unique_ptr<Backend> backend_;
  MemoryHold arena_;
  MemoryHold pin_;
  std::optional<Executor> executor_;
};
ON_EACH_BACKEND(Executors);

TEST_P(Executors, ReplaysAScheduleInOrder) {
  start();
  int meanwhiles = 0;
  for (int step = 0; step < 100; ++step) {
    run(kAllPhases, [&] { ++meanwhiles; });
    ASSERT_EQ(result(), 2 * step);
    ASSERT_EQ(weight(), step + 1);
  }
  EXPECT_EQ(meanwhiles, 100);
}

TEST_P(Executors, IssuesAnInstructionAfterTheOneThatItFollows) {
  start();
  std::atomic<int> issued = 0;
  tiny_.at(TinySchedule::kIncrement).follows = TinySchedule::kDouble;
  tiny_.twice.body = [&](const Launch&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    ++issued;
  };
  tiny_.increment.body = [&](const Launch&) { EXPECT_EQ(issued++, 1); };
  run();
  EXPECT_EQ(issued, 2);
}

TEST_P(Executors, RunsOnlyThePhaseThatIsAskedFor) {
  start();
  for (int step = 0; step < 3; ++step) run(kUpdatePhase);
  EXPECT_EQ(result(), 0);
  run(kPassPhase);
  EXPECT_EQ(result(), 6);
  EXPECT_EQ(weight(), 3);
}

TEST_P(Executors, AnErrorWakesItsWaitersAndIsThrownOnce) {
  start();
  run();
  tiny_.at(TinySchedule::kIncrement).records = true;
  tiny_.at(TinySchedule::kDownload).waits[kHostStream] = TinySchedule::kIncrement;
  for (LambdaOp* op : {&tiny_.twice, &tiny_.increment}) {
    const float stale = result();
    const auto body = std::exchange(op->body, [](const Launch&) { refuse("no luck"); });
    EXPECT_THAT([&] { run(); }, ThrowsMessage<Refusal>(HasSubstr("no luck")));
    EXPECT_EQ(result(), stale);
    op->body = body;
    const float before = weight();
    run();
    EXPECT_EQ(result(), 2 * before);
  }
}

TEST_P(Executors, AnErrorOnTheCallingThreadIsThrownAfterTheStreamsStop) {
  start();
  EXPECT_THAT([&] { run(kAllPhases, [] { fail("no data"); }); }, ThrowsMessage<Error>(HasSubstr("no data")));
  const float before = weight();
  run();
  EXPECT_EQ(weight(), before + 1);
}

TEST_P(Executors, PoisonShowsAnOutputThatWasNotWritten) {
  start({.poison = true});
  tiny_.twice.body = [](const Launch&) {};
  run();
  EXPECT_TRUE(std::isnan(result()));
}

TEST_P(Executors, TimesEveryInstruction) {
  start({.timed = true});
  run();
  const std::vector<Span> spans = executor_->spans();
  ASSERT_EQ(spans.size(), 4);
  for (const Span& span : spans) EXPECT_LE(span.start, span.end);
  EXPECT_LE(spans[TinySchedule::kUpload].end, spans[TinySchedule::kDouble].start);
  EXPECT_LE(spans[TinySchedule::kDouble].end, spans[TinySchedule::kDownload].start);
}

}  // namespace
}  // namespace spillway::test
