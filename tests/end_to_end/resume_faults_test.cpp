#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "chunks/checkpoint/reader.h"
#include "runtime/io/json.h"
#include "tests/end_to_end/resume_support.h"
#include "tests/runtime/io/file_size_limit.h"
#include "tests/support/command.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class ResumeFaults : public RunFolderTest {
 protected:
  fs::path step(int64_t number) const { return scratch_ / fmt::format("run/checkpoints/step-{}", number); }

  int64_t newest() const { return checkpoints("run").empty() ? 0 : checkpoints("run").front(); }

  static bool has_stepped(const LiveProgram& program) { return program.output().find("  loss ") != std::string::npos; }

  static void flip_last_byte(const fs::path& file) {
    std::string content = read_file(file);
    content.back() ^= 1;
    write_file(file, content);
  }
};

TEST_F(ResumeFaults, DamagedCheckpointsArePassedOverAndNamed) {
  run(train("whole"));
  run(train("run", "--save-every 2 --keep-last 9 --stop-after 8"));
  fs::resize_file(step(8) / "weight-00000.safetensors", 5000);
  flip_last_byte(step(6) / "exp_avg_sq-00000.safetensors");  // Found only when nearly all is loaded.
  fs::remove(step(4) / kManifestFile);
  EXPECT_THAT(run("inspect run --verify", 2), HasSubstr("3 of 4 checkpoints"));

  // The one checkpoint to keep is the new one, although damaged ones have higher numbers.
  EXPECT_THAT(run(train("run", "--keep-last 1 --stop-after 3")),
              AllOf(HasSubstr("step-8/weight-00000.safetensors has 5000 bytes"),
                    HasSubstr("step-6/exp_avg_sq-00000.safetensors: tensor"), HasSubstr("step-4/manifest.json"),
                    HasSubstr("Resuming from run/checkpoints/step-2")));
  EXPECT_THAT(checkpoints("run"), ElementsAre(3));
  EXPECT_TRUE(fs::exists(step(6) += ".damaged"));
  run(train("run"));
  expect_same_result("run", "whole");
}

TEST_F(ResumeFaults, IfNoneVerifiesItNeverStartsAfresh) {
  run(train("run", "--save-every 2 --keep-last 1 --stop-after 4"));
  flip_last_byte(step(4) / "weight-00000.safetensors");
  const Files before = files("run");
  EXPECT_THAT(run(train("run"), 2), HasSubstr("no checkpoint in run/checkpoints verifies"));
  EXPECT_THAT(run("export run --out exported", 2), HasSubstr("does not match its checksum"));
  EXPECT_TRUE(files("run") == before);
  EXPECT_FALSE(fs::exists(scratch_ / "exported"));
}

TEST_F(ResumeFaults, AFullDiskEndsTheRunAndTheLastCheckpointStands) {
  run(train("whole"));
  run(train("run", "--keep-last 1 --stop-after 3"));
  for (const std::string flags : {"", "--no-background-save"}) {
    const FileSizeLimit limit(50'000);  // The program inherits it.
    EXPECT_THAT(run(train("run", "--keep-last 1 --save-every 2 " + flags), 1), HasSubstr("step 4 was not saved"));
    EXPECT_THAT(checkpoints("run"), ElementsAre(3));
  }
  run(train("run"));
  expect_same_result("run", "whole");
}

TEST_F(ResumeFaults, TooLittleDiskIsRefusedBeforeTraining) {
  write_file(scratch_ / "model/config.json",
             R"({"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1,)"
             R"( "num_attention_heads": 8, "vocab_size": 96})");  // A million checkpoints take 200 TB.
  if (fs::space(scratch_.path()).available > 100e12) GTEST_SKIP() << "this disk is too large to fill";
  EXPECT_THAT(run(train("run", "--from-scratch --steps 1000000 --save-every 1 --keep-last 1000000"), 2),
              AllOf(HasSubstr("is free"), HasSubstr("--keep-last 1")));
  EXPECT_FALSE(fs::exists(scratch_ / "run"));
}

TEST_F(ResumeFaults, ASecondRunIsRefusedAndAKilledOneLeavesNoLock) {
  const std::string endless = train("run", "--steps 1000000 --save-every 2");
  {
    LiveProgram first(scratch_.path(), endless);
    ASSERT_TRUE(first.run_until([&] { return newest() > 0; })) << first.output();
    EXPECT_THAT(run(endless, 2), HasSubstr("another run is using --out run"));
  }
  EXPECT_THAT(run(fmt::format("{} --stop-after {}", endless, newest() + 1)), HasSubstr("Resuming from"));
}

TEST_F(ResumeFaults, ASignalSavesTheStepAndExits) {
  const std::string flags = "--steps 1000000";
  for (const int signal : {SIGTERM, SIGINT}) {
    LiveProgram program(scratch_.path(), train("run", flags));
    ASSERT_TRUE(program.run_until([&] { return has_stepped(program); })) << program.output();
    program.send(signal);
    EXPECT_EQ(program.exit_status(), 1);
    EXPECT_THAT(program.output(), HasSubstr(fmt::format("stopped the run after step {};", newest())));
    EXPECT_EQ(std::ssize(history("run")), newest());
  }
  run(train("whole", fmt::format("{} --stop-after {}", flags, newest())));
  EXPECT_EQ(history("run"), history("whole"));
  EXPECT_TRUE(files(fmt::format("run/checkpoints/step-{}", newest())) ==
              files(fmt::format("whole/checkpoints/step-{}", newest())));
}

TEST_F(ResumeFaults, ARunOutlivesTheReaderOfItsOutput) {
  Command job({"sh", "-c", R"(cd "$1" && "$0" $2 2>&1 | true)", program_path(), scratch_.path(), train("run")});
  job.wait();
  EXPECT_EQ(newest(), 20);
  EXPECT_TRUE(fs::exists(scratch_ / "run/final/model.safetensors"));
}

TEST_F(ResumeFaults, ARankThatDiesInASaveEndsTheJobAndLosesNoCommittedStep) {
  const std::string flags = "--steps 1000000 --nproc 2 --save-every 1 --no-background-save";
  Command job({"sh", "-c", R"(cd "$1" && exec "$0" $2)", program_path(), scratch_.path(), train("run", flags)});
  ASSERT_TRUE(job.await_output("Saved"));
  std::vector<int> second_rank = job.survivors();
  std::erase_if(second_rank, [](int process) {
    std::ifstream environment(fmt::format("/proc/{}/environ", process));
    for (std::string variable; std::getline(environment, variable, '\0');) {
      if (variable == "SPILLWAY_RANK=1") return false;
    }
    return true;
  });
  ASSERT_EQ(second_rank.size(), 1);
  const auto is_saving = [&] {
    return fs::exists(scratch_ / fmt::format("run/checkpoints/.step-{}.spillway-partial", newest() + 1));
  };
  while (!is_saving()) ASSERT_EQ(kill(second_rank[0], 0), 0);
  const int64_t committed = newest();
  kill(second_rank[0], SIGKILL);
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, HasSubstr("rank 1"));
  EXPECT_THAT(job.survivors(), testing::IsEmpty());
  ASSERT_GE(newest(), committed);
  EXPECT_THAT(run(train("run", fmt::format("--steps 1000000 --stop-after {}", newest() + 1))),
              AllOf(HasSubstr("Resuming from"), testing::Not(HasSubstr("passing over"))));
}

// Each kill waits for a stage of the next save, and then for a seeded time.
TEST_F(ResumeFaults, AHundredKillsLoseNoCommittedStep) {
  constexpr std::array kStages = {"",
                                  "checkpoints/.step-{}.spillway-partial",
                                  "checkpoints/.step-{}.spillway-partial/weight-00000.safetensors",
                                  "checkpoints/.step-{}.spillway-partial/exp_avg_sq-00000.safetensors",
                                  "checkpoints/.step-{}.spillway-partial/manifest.json",
                                  "checkpoints/step-{}"};
  const std::string flags = "--steps 1000000 --seq-len 16 --eval-split 0.3 --eval-every 2 --keep-last 1 ";
  std::mt19937 random(6);  // NOLINT(bugprone-random-generator-seed): the same moments on every run.
  for (int kills = 0; kills < 100; ++kills) {
    const int64_t committed = newest();
    const std::string stage = kStages[kills % kStages.size()];
    const fs::path sign = scratch_ / "run" / fmt::format(fmt::runtime(stage), committed + 1);
    LiveProgram program(
        scratch_.path(),
        train("run", flags + (random() % 2 == 0 ? "--save-every 1" : "--save-every 1 --no-background-save")));
    ASSERT_TRUE(program.run_until([&] {
      return stage.empty() || (has_stepped(program) && fs::exists(sign)) || newest() > committed;
    })) << program.output();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (stage.empty() ? 60'000 : 1500)));
    const int64_t seen = newest();
    program.send(SIGKILL);
    ASSERT_EQ(program.exit_status(), -SIGKILL) << program.output();
    ASSERT_GE(newest(), std::max(seen, committed));
    ASSERT_THAT(program.output(), testing::Not(HasSubstr("passing over")));
    for (const int64_t number : checkpoints("run")) CheckpointReader(step(number)).verify();
  }
  ASSERT_GE(newest(), 16);
  const std::string to_the_end = fmt::format("{} --stop-after {}", flags, newest() + 2);
  run(train("run", to_the_end));
  run(train("whole", to_the_end));
  EXPECT_EQ(history("run"), history("whole"));
  EXPECT_TRUE(files("run/checkpoints") == files("whole/checkpoints"));
}

TEST_F(ResumeFaults, LoadingSavingAndExportingStayWithinBudgetsThatAreNearlyFull) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory is beyond any budget";
#endif
  // Its state is larger than the plan's reserve, so that a second copy would show.
  write_file(scratch_ / "model/config.json",
             R"({"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2,)"
             R"( "num_attention_heads": 8, "vocab_size": 2048})");
  std::string command =
      train("run", "--from-scratch --steps 2 --seq-len 4 --batch 1 --offload-optim-frac 0.5 --keep-last 1");
  const std::string text = run("plan --json" + command.substr(command.find(' ')));
  const Json plan = Json::parse(text.substr(text.find('{')), "the plan");
  const int64_t device = plan["device_bytes"].integer(0, INT64_MAX) * 100 / 95;
  const int64_t host = plan["host_bytes"].integer(0, INT64_MAX) * 100 / 95;
  command += fmt::format(" --gpu-memory {} --host-memory {} --save-every 1", device, host);
  for (const std::string flags : {"", " --allow-change steps --steps 3"}) {
    if (!flags.empty()) command.erase(command.find("--steps 2"), 9);
    LiveProgram program(scratch_.path(), command + flags);
    ASSERT_EQ(program.exit_status(), 0) << program.output();
    EXPECT_LE(program.peak_bytes(), device + host);
  }
  EXPECT_THAT(column("run", "device_peak_bytes"), AllOf(testing::SizeIs(3), testing::Each(testing::Le(device))));
  EXPECT_THAT(column("run", "host_peak_bytes"), testing::Each(testing::Le(host)));
}

}  // namespace
}  // namespace spillway::test
