#include <gmock/gmock.h>
#include <signal.h>
#include <unistd.h>

#include <array>

#include "runtime/ranks/launch/launch.h"
#include "tests/support/backend_test.h"
#include "tests/support/ranks.h"

namespace spillway {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr double kShortTimeout = 4;

[[noreturn]] void stall() {
  for (;;) pause();
}

// Its output, once it has ended with that status and left nothing behind.
std::string expect_end(test::Command& job, int status) {
  const test::Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, status) << outcome.output;
  EXPECT_THAT(job.survivors(), testing::IsEmpty());
  return outcome.output;
}

class RankFailure : public test::BackendTest {
 protected:
  // Three ranks sum again and again, until `fault` strikes on rank 1.
  std::unique_ptr<test::Command> start(const std::function<void(Communicator&)>& fault, bool short_timeout = false) {
    const auto body = [&](World& world) {
      std::byte* data = device().upload(std::vector<std::byte>(400));
      const auto group = world.connect(0, world.rank(), on_gpu());
      for (int step = 0;; ++step) {
        if (step == 2 && world.rank() == 1) fault(*group);
        group->all_reduce(data, data, DType::kFp32, 100, device().stream().cuda_stream());
        device().stream().synchronize();
      }
    };
    // Starting CUDA and NCCL must fit in the timeout too.
    const double timeout = short_timeout ? kShortTimeout * (on_gpu() ? 5 : 1) : 1e6;
    return test::start_ranks(3, body, {.on_gpu = on_gpu(), .timeout_seconds = timeout});
  }
};
ON_EACH_BACKEND(RankFailure);

TEST_P(RankFailure, ADeath) {
  EXPECT_THAT(expect_end(*start([](Communicator&) { raise(SIGKILL); }), 1), HasSubstr("rank 1 was killed by signal 9"));
}

TEST_P(RankFailure, AnExitWithStatus0) {
  EXPECT_THAT(expect_end(*start([](Communicator&) { _exit(0); }), 1), HasSubstr("rank 1 ended the job"));
}

TEST_P(RankFailure, AnException) {
  EXPECT_THAT(expect_end(*start([](Communicator&) { fail("the disk is full"); }), 1),
              HasSubstr("spillway: rank 1: the disk is full"));
}

TEST_P(RankFailure, AFailureThatCannotUnwind) {
  const auto job = start([](Communicator& group) {
    group.report_failure("a kernel failed");
    stall();
  });
  EXPECT_THAT(expect_end(*job, 1), HasSubstr("rank 1 failed: a kernel failed"));
}

TEST_P(RankFailure, AStallBetweenCollectives) {
  EXPECT_THAT(expect_end(*start([](Communicator&) { stall(); }, true), 1),
              AllOf(HasSubstr("error: rank 1 stalled: "), HasSubstr("waited in an all-reduce")));
}

TEST_P(RankFailure, AFrozenProcess) {
  EXPECT_THAT(expect_end(*start([](Communicator&) { raise(SIGSTOP); }, true), 1), HasSubstr("error: rank 1 "));
}

void gather_for_ever(World& world) {
  for (;;) world.all_gather("");
}

std::unique_ptr<test::Command> start_with_fault_on_rank_2(void (*fault)(), double timeout = 1e6) {
  const auto before_joining = [&](int rank) {
    if (rank == 2) fault();
  };
  return test::start_ranks(3, gather_for_ever, {.timeout_seconds = timeout, .before_joining = before_joining});
}

TEST(RankFailureInStartUp, ADeath) {
  const auto job = start_with_fault_on_rank_2([] { raise(SIGKILL); });
  EXPECT_THAT(expect_end(*job, 1), HasSubstr("rank 2 was killed by signal 9"));
}

TEST(RankFailureInStartUp, AStall) {
  const auto job = start_with_fault_on_rank_2([] { stall(); }, kShortTimeout);
  EXPECT_THAT(expect_end(*job, 1), HasSubstr("error: rank 2 stalled in start-up"));
}

TEST(RankFailureAtTheEnd, AStall) {
  const auto body = [](World& world) {
    if (world.rank() == 0) stall();
  };
  EXPECT_THAT(expect_end(*test::start_ranks(3, body, {.timeout_seconds = kShortTimeout}), 1),
              HasSubstr("error: rank 0 stalled"));
}

TEST(RankFailureUnderTheSupervisor, ItsLastWordNamesTheRankThatStalled) {
  const auto body = [](World& world) {
    if (world.rank() == 1) stall();
    gather_for_ever(world);
  };
  const auto report = [](const std::string& reason) { report_exit(1, reason); };
  EXPECT_THAT(expect_end(*test::start_ranks(2, body, {.timeout_seconds = kShortTimeout, .on_end = report}), 1),
              AllOf(HasSubstr("spillway: rank 0: rank 1 stalled: "), Not(HasSubstr("ended the job"))));
}

void gather_different_lengths(World& world) {
  std::array<std::byte, 16> data{};
  world.connect(0, 0, false)->all_gather(data.data(), data.data(), 4 + 4 * world.rank(), nullptr);
}

TEST(RankFailureInAMessage, ItsLengthDiffers) {
  EXPECT_THAT(expect_end(*test::start_ranks(2, gather_different_lengths), 1),
              testing::ContainsRegex("rank (0 sent 4|1 sent 8) bytes in an all-gather, not"));
}

TEST(RankFailureInAMessage, ItsLengthDiffersOverMpi) {
  const test::Outcome outcome = test::start_ranks(2, gather_different_lengths, {.launcher = test::mpirun(2)})->wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, testing::AnyOf(HasSubstr("rank 0 sent 4 bytes in an all-gather, not 8"),
                                             HasSubstr("an all-gather with rank 1 failed")));
}

TEST(RankRefusal, OnAllRanksIsSaidOnce) {
  const std::string output = expect_end(*test::start_ranks(4, [](World&) { refuse("--tp 3 does not divide 4"); }), 2);
  EXPECT_EQ(output.substr(output.find("spillway: ")), "spillway: --tp 3 does not divide 4\n");
}

TEST(RankRefusal, OnOneRankEndsTheOthersInTheirCollective) {
  const auto body = [](World& world) {
    if (world.rank() == 0) refuse("another run uses --out");
    gather_for_ever(world);
  };
  EXPECT_THAT(expect_end(*test::start_ranks(3, body, {.timeout_seconds = 1e6}), 2),
              AllOf(HasSubstr("spillway: another run uses --out"), Not(HasSubstr("error:"))));
}

// As srun does by default, this launcher leaves the others running.
TEST(RankFailureUnderALenientLauncher, ADeath) {
  if (test::Command({"mpirun", "--version"}).wait().output.find(") 4.") == std::string::npos) {
    GTEST_SKIP() << "only Open MPI 4's mpirun has this setting";
  }
  const auto body = [](World& world) {
    world.all_gather("");
    if (world.rank() == 1) raise(SIGKILL);
    stall();
  };
  const auto job = test::start_ranks(
      3, body, {.timeout_seconds = kShortTimeout, .launcher = test::mpirun(3, {"--mca", "orte_enable_recovery", "1"})});
  EXPECT_THAT(job->wait().output, HasSubstr("error: rank 1 has died"));
  EXPECT_THAT(job->survivors(), testing::IsEmpty());
}

}  // namespace
}  // namespace spillway
