#include "runtime/ranks/launch/launch.h"

#include <gmock/gmock.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>

#include "runtime/host/host.h"
#include "tests/support/ranks.h"

namespace spillway {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

void announce_ready(World& world) {
  world.all_gather("");
  if (world.rank() == 0) std::puts("ready");
}

class LaunchSignal : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Of, LaunchSignal, testing::Values(SIGTERM, SIGINT), testing::PrintToStringParamName());

TEST_P(LaunchSignal, ReachesEveryRankAndLeavesItTimeToSave) {
  const auto job = test::start_ranks(3, [](World& world) {
    static std::atomic<int> received = 0;
    signal(GetParam(), [](int) { ++received; });
    announce_ready(world);
    while (received == 0) std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(2500ms);  // Longer than the others get after a failure.
    EXPECT_EQ(received, 1);
    world.all_gather("");
    std::puts("saved");
  });
  ASSERT_TRUE(job->await_output("ready"));
  kill(-job->process(), GetParam());  // The whole group, as a terminal does.
  const test::Outcome outcome = job->wait();
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, HasSubstr("saved"));
}

TEST(Launch, SigtermToEveryProcessLeavesTheRanksTimeToSave) {
  const auto job = test::start_ranks(2, [](World& world) {
    static std::atomic<bool> received = false;
    signal(SIGTERM, [](int) { received = true; });
    announce_ready(world);
    while (!received) std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(2500ms);
    world.all_gather("");
    std::puts("saved");
  });
  ASSERT_TRUE(job->await_output("ready"));
  for (const int process : job->survivors()) kill(process, SIGTERM);  // As systemd stops a service.
  const test::Outcome outcome = job->wait();
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, HasSubstr("saved"));
}

TEST(Launch, KillingItKillsTheRanks) {
  const auto job = test::start_ranks(3, [](World& world) {
    signal(SIGTERM, SIG_IGN);
    announce_ready(world);
    for (;;) pause();
  });
  ASSERT_TRUE(job->await_output("ready"));
  ASSERT_EQ(job->survivors().size(), 4);  // With the supervisor.
  kill(job->process(), SIGKILL);
  for (int tries = 0; tries < 600 && !job->survivors().empty(); ++tries) std::this_thread::sleep_for(100ms);
  EXPECT_THAT(job->survivors(), testing::IsEmpty());
}

TEST(Launch, JoinsTheJobOfALauncher) {
  test::on_ranks(3, [](World& world) { EXPECT_EQ(world.all_gather("").size(), 3); }, {.launcher = test::mpirun(3)});
}

TEST(Launch, RefusesALauncherOfAnotherSize) {
  const test::Outcome outcome = test::start_ranks(3, [](World&) {}, {.launcher = test::mpirun(2)})->wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.output, HasSubstr("--nproc is 3, but the launcher started 2"));
}

TEST(Launch, OneRankNeedsNoLauncher) {
  const pid_t before = getpid();
  launch_ranks(1);
  EXPECT_EQ(getpid(), before);
  EXPECT_THROW(launch_ranks(0), Refusal);
}

TEST(Launch, NeedsNeitherMpiNorNvidiasLibraries) {
  const auto body = [](World& world) {
    EXPECT_EQ(world.all_gather("").size(), 2);
    EXPECT_THAT(test::read_file("/proc/self/maps"),
                testing::Not(testing::ContainsRegex("libmpi|libcublas|libcudnn|libnccl|libnvrtc")));
  };
  test::on_ranks(2, body, {.launcher = {"env", "PATH=/nonexistent"}});
}

TEST(Launch, RefusesLaunchersWhoseJobItCannotJoin) {
  const test::ScratchFolder folder;
  for (const char* ranks : {"--nproc=1", "--nproc=2"}) {
    for (const auto& [size, rank, name] :
         {std::tuple("WORLD_SIZE=4", "RANK=0", "torchrun"), {"PMI_SIZE=4", "PMI_RANK=0", "MPICH"}}) {
      const test::Outcome outcome =
          test::Command({test::program_path(), "train", ranks, "--out", folder / "run"}, {size, rank}).wait();
      EXPECT_EQ(outcome.status, 2);
      EXPECT_THAT(outcome.output, testing::AllOf(HasSubstr(name), HasSubstr("has started 4 processes")));
    }
  }
}

TEST(Launch, NoticesRanksThatMpirunHasBoundToFewCpus) {
  cpu_set_t cpus;
  ASSERT_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
  if (CPU_COUNT(&cpus) < 4) GTEST_SKIP() << "two ranks leave no CPU idle here";
  const auto bind = [](int) { bind_process(std::to_string(sched_getcpu())); };
  const auto job = test::start_ranks(2, [](World&) {}, {.launcher = test::mpirun(2), .before_joining = bind});
  EXPECT_THAT(job->wait().output, HasSubstr("mpirun has bound each rank to 1 of"));
}

TEST(Launch, PassesArgumentsOnAsTheyAre) {
  const std::string model = "./no such; $(folder) 'here'";
  const test::Outcome outcome =
      test::Command({test::program_path(), "train", "--nproc", "2", "--device", "cpu", "--model", model,
                     "--random-data", "--steps", "1", "--no-save", "--out", (test::ScratchFolder() / "run")})
          .wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.output, HasSubstr(model));
  EXPECT_EQ(outcome.output.find("spillway: "), outcome.output.rfind("spillway: ")) << outcome.output;
}

// Without PMIx each task of a Slurm step would be a world of its own, and train alone.
TEST(Launch, RefusesTasksThatMpiCannotJoin) {
  const test::Outcome outcome =
      test::start_ranks(2, [](World&) {},
                        {.launcher = {"env", "SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID=1", "OMPI_MCA_btl=self",
                                      "OMPI_MCA_ess_singleton_isolated=1"}})
          ->wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.output, HasSubstr("rank 1: the launcher started 2 ranks, but MPI finds 1"));
}

}  // namespace
}  // namespace spillway
