#include "runtime/ranks/job/watchdog.h"

#include <gmock/gmock.h>

#include <deque>
#include <set>
#include <tuple>

namespace spillway {
namespace {

using testing::StartsWith;

// Four watchdogs on a made-up clock, with a timeout of 100 s and 20 s of silence.
class WatchdogTest : public testing::Test {
 protected:
  WatchdogTest() {
    for (int rank = 0; rank < 4; ++rank) {
      dogs_.emplace_back(rank, 4, WatchdogLimits{100, 20},
                         [this, rank](int peer, Note note) { mail_.emplace_back(rank, peer, note); });
    }
  }

  // The first reason that any gives.
  std::string run(int seconds) {
    for (int tick = 0; tick < 2 * seconds; ++tick) {
      for (int rank = 0; rank < 4; ++rank) {
        if (dead_.contains(rank)) continue;
        if (const auto reason = dogs_[rank].advance(0.5)) return *reason;
      }
      for (; !mail_.empty(); mail_.pop_front()) {
        const auto [from, to, note] = mail_.front();
        if (!dead_.contains(to)) dogs_[to].hear(from, note);
      }
    }
    return "";
  }

  std::deque<Watchdog> dogs_;
  std::deque<std::tuple<int, int, Note>> mail_;
  std::set<int> dead_;
};

TEST_F(WatchdogTest, AllowsLongWorkAndManyShortWaits) {
  EXPECT_EQ(run(1000), "");
  for (int i = 0; i < 5; ++i) {
    const Watchdog::Wait wait(dogs_[0], "a gather", {1});
    EXPECT_EQ(run(99), "");
  }
}

TEST_F(WatchdogTest, BlamesTheEndOfAChainOfWaits) {
  const Watchdog::Wait first(dogs_[0], "an exchange", {1});
  EXPECT_EQ(run(10), "");
  const Watchdog::Wait second(dogs_[1], "an exchange", {2});
  const Watchdog::Wait third(dogs_[2], "an exchange", {3});
  EXPECT_EQ(run(90), "");
  EXPECT_EQ(run(2), "rank 3 stalled: rank 0 waited in an exchange for the timeout of 100 s");
}

TEST_F(WatchdogTest, DoesNotBlameBusyRanksThatHaveArrived) {
  Watchdog::Wait wait(dogs_[0], "a gather", {1, 2, 3});
  wait.arrived(2);
  EXPECT_THAT(run(102), StartsWith("ranks 1, 3 stalled: "));
}

TEST_F(WatchdogTest, TellsOfADeadlock) {
  std::deque<Watchdog::Wait> waits;
  for (int rank = 0; rank < 4; ++rank) waits.emplace_back(dogs_[rank], "an exchange", std::vector{rank ^ 1});
  EXPECT_THAT(run(102), testing::AllOf(StartsWith("rank 1 did not arrive"), testing::HasSubstr("their calls differ")));
}

TEST_F(WatchdogTest, NoticesADeathWithin30SecondsThoughNobodyWaits) {
  dead_ = {3};
  EXPECT_THAT(run(25), StartsWith("rank 3 has died"));
}

TEST_F(WatchdogTest, NamesARankThatDoesNotAnswer) {
  const Watchdog::Wait wait(dogs_[0], "a gather", {1});
  EXPECT_EQ(run(95), "");
  dead_ = {2};
  EXPECT_THAT(run(10), StartsWith("rank 2 stalled and cannot be reached"));
}

TEST_F(WatchdogTest, NoticesAWaitForARankThatHasFinished) {
  dogs_[2].leave(Note::kFinished);
  const Watchdog::Wait wait(dogs_[0], "a gather", {1});
  EXPECT_EQ(run(50), "");
  const Watchdog::Wait hopeless(dogs_[1], "an all-reduce", {2});
  EXPECT_EQ(run(11), "rank 2 has finished, but rank 1 waits for it in an all-reduce");
}

TEST_F(WatchdogTest, EndsTheOthersIfNoLauncherDoesAfterAFailure) {
  dogs_[1].leave(Note::kFailed);
  EXPECT_EQ(run(3), "");
  dogs_[1].leave(Note::kGone);
  dead_ = {1};
  EXPECT_EQ(run(20), "rank 1 failed");
}

TEST_F(WatchdogTest, AllHaveLeftUnlessOneHasGivenUp) {
  for (Watchdog& dog : dogs_) {
    EXPECT_FALSE(dogs_[0].all_have_left());
    dog.leave(&dog == &dogs_[1] ? Note::kFailed : Note::kFinished);
    EXPECT_EQ(run(1), "");
  }
  EXPECT_TRUE(dogs_[0].all_have_left());
  dogs_[0].hear(1, Note::kGone);
  EXPECT_FALSE(dogs_[0].all_have_left());
}

}  // namespace
}  // namespace spillway
