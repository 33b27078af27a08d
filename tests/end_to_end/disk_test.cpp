#include <fmt/core.h>

#include <sys/resource.h>

#include <csignal>
#include <regex>

#include "runtime/io/json.h"
#include "runtime/io/spill_file.h"
#include "tests/end_to_end/resume_support.h"
#include "tests/runtime/io/file_size_limit.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kOffloaded = " --offload-optim-frac 1 --offload-param-frac 1 --shard-param-frac 1 ";

class DiskRuns : public RunFolderTest {
 protected:
  static std::string on_disk(const std::string& flags = "") {
    return flags + kOffloaded + "--offload-dir spill --offload-disk-frac 1";
  }
};

TEST_F(DiskRuns, ACheckpointGoesBetweenMemoryAndTheDisk) {
  run(train("whole"));
  run(train("run", on_disk("--stop-after 2")));
  run(train("run", "--stop-after 4"));
  EXPECT_THAT(run(train("run", on_disk())), HasSubstr("TB written a day"));
  expect_same_result("run", "whole");
}

TEST_F(DiskRuns, RanksAndRunsShareAFolderAndAKillLeavesNothing) {
  LiveProgram other(scratch_.path(), train("other", on_disk("--steps 100000")));
  ASSERT_TRUE(other.await_output("  loss "));
  other.send(SIGSTOP);
  run(train("whole", "--nproc 2 --steps 3"));
  run(train("run", on_disk("--nproc 2 --steps 3")));
  expect_same_result("run", "whole");
  other.send(SIGKILL);
  EXPECT_EQ(other.exit_status(), -SIGKILL);
  EXPECT_TRUE(fs::is_empty(scratch_ / "spill"));
}

TEST_F(DiskRuns, AnErrorOfTheDiskEndsTheRunAndTheLastCheckpointStands) {
  run(train("run", on_disk("--steps 100000 --stop-after 2")));
  const FileSizeLimit without_a_signal(1 << 30);  // The program inherits it.
  LiveProgram program(scratch_.path(), train("run", on_disk("--steps 100000")));
  ASSERT_TRUE(program.await_output("  loss "));
  // From here on the program's writes to the far part of its spill file fail.
  const rlimit limit{50'000, 50'000};
  ASSERT_EQ(prlimit(program.process(), RLIMIT_FSIZE, &limit, nullptr), 0);
  EXPECT_EQ(program.exit_status(), 1);
  EXPECT_THAT(program.output(), HasSubstr("cannot write the spill file in spill"));
  run("inspect run --verify");
  const std::string stop = "--steps 100000 --stop-after 3";
  run(train("run", on_disk(stop)));
  run(train("whole", stop));
  EXPECT_EQ(history("run"), history("whole"));
}

TEST_F(DiskRuns, ARefusalOffersTheDiskAndThePlanThenUsesIt) {
  const std::string plan = "plan --model model --batch 1 --seq-len 16 --chunk-size 2000 --machine h100 --json ";
  const Json roomy = Json::parse(run(plan + "--offload-dir spill"), "the plan");
  EXPECT_EQ(roomy["disk_bytes"].integer(0, INT64_MAX), 0);
  EXPECT_FALSE(fs::exists(scratch_ / "spill"));

  write_file(scratch_ / "model/config.json",
             R"({"model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632,
                 "num_hidden_layers": 4, "num_attention_heads": 16})");
  const std::string tight = "plan --model model --batch 1 --machine h100 --gpu-memory 2.5GiB --host-memory 2GiB ";
  EXPECT_THAT(run(tight, 2), HasSubstr("add --offload-dir"));
  EXPECT_THAT(run(tight + "--disk-space 1MiB", 2), AllOf(HasSubstr("of disk"), Not(HasSubstr("add --offload-dir"))));
  const auto seconds = [&](const std::string& disk) {
    return Json::parse(run(tight + "--json " + disk), "the plan")["step_seconds"].positive();
  };
  EXPECT_NEAR(seconds("--offload-dir spill") / seconds("--disk-read-rate 2GB --disk-write-rate 2GB"), 2, 0.2);
}

TEST_F(DiskRuns, WhatARefusalOffersWorksAsItStands) {
  const auto offer = [&](const std::string& command, const char* pattern) {
    const std::string refusal = run(command, 2);
    std::smatch found;
    EXPECT_TRUE(std::regex_search(refusal, found, std::regex(pattern))) << refusal;
    return found.str(1);
  };
  const std::string plan = "plan --model model --device cpu --seq-len 32 --batch 16 ";
  for (const std::string& flags : {on_disk("--disk-space 100KiB --gpu-memory 300KiB") + " ",
                                   std::string("--placement static --layer-major 16 --gpu-memory 200KiB ")}) {
    run(plan + flags + offer(plan + flags, "This would fit: ([^;]+);"));
  }
  const std::string trace = on_disk("trace --model model --device cpu --out traced --disk-space 100KiB");
  run(offer(trace, "\n  spillway (.*)"));
  EXPECT_FALSE(fs::exists(scratch_ / "traced"));
}

TEST_F(DiskRuns, DoctorMeasuresItForPlansAndTraceGivesItLanes) {
  const std::string plan = on_disk("plan --model model");
  EXPECT_THAT(run(plan + " --device cpu"), HasSubstr("is taken to move"));
  EXPECT_THAT(run("doctor --device cpu --offload-dir spill --save profile.json"), HasSubstr("spill reads"));
  const double rate = Json::read(scratch_ / "profile.json")["disk"]["read_bytes"].positive();
  for (const char* machine : {" --device cpu", " --machine profile.json"})
    EXPECT_THAT(run(plan + machine), HasSubstr(fmt::format("read at {:.3g} GB/s", rate / 1e9)));

  EXPECT_THAT(run(on_disk("trace --model model --device cpu --seq-len 16 --batch 2 --steps 2 --out traced")),
              AllOf(HasSubstr("disk write"), HasSubstr("disk read of")));
  EXPECT_TRUE(fs::is_empty(scratch_ / "spill"));
}

TEST_F(DiskRuns, FlagsWithoutAFolderAndMemoryThatPosesAsADiskAreRefused) {
  EXPECT_THAT(run(train("run", "--offload-disk-frac 1"), 2), HasSubstr("need --offload-dir"));
  if (!examine_disk("/dev/shm").is_memory) GTEST_SKIP() << "there is no tmpfs at /dev/shm";
  const std::string plan = fmt::format(
      "plan --model model --device cpu --micro-batch 1 --recompute all{}"
      "--offload-disk-frac 1 --offload-dir ",
      kOffloaded);
  EXPECT_THAT(run(plan + "/dev/shm"), HasSubstr("is in memory"));
  const std::string output = run(plan + "/dev/shm --json");
  const int64_t host = Json::parse(output.substr(output.find('{')), "the plan")["host_bytes"].integer(1, INT64_MAX);
  EXPECT_THAT(run(fmt::format("{}/dev/shm --host-memory {}", plan, host), 2), HasSubstr("a real disk"));
}

}  // namespace
}  // namespace spillway::test
