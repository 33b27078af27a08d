// A run replaces only what it wrote, and calls no failure a success.

#include "runtime/base/error.h"
#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

using KeptWork = RunFolderTest;

TEST_F(KeptWork, ResultsOfOthersAreRefusedAndStayAsTheyAre) {
  int count = 0;
  for (const std::string name : {"final/LICENSE", "adapter/adapter_config.json", "metrics.jsonl", "finished.json"}) {
    const std::string out = fmt::format("out{}", ++count);
    fs::create_directories((scratch_ / out / name).parent_path());
    write_file(scratch_ / out / name, R"({"accuracy": 0.93})");
    const Files before = files(out);
    EXPECT_THAT(run(train(out), 2), AllOf(HasSubstr(name.substr(0, name.find('/'))), HasSubstr("--overwrite")));
    EXPECT_EQ(files(out), before);
  }
}

TEST_F(KeptWork, LinksCountAndOverwriteLeavesWhatTheyPointTo) {
  run(train("other", "--steps 1"));
  const Files other = files("other");
  for (const std::string name : {"final", "metrics.jsonl"}) {
    fs::create_directory(scratch_ / (name + "-link"));
    fs::create_symlink(scratch_ / "other" / name, scratch_ / (name + "-link") / name);
    run(train(name + "-link", "--steps 2"), 2);
    run(train(name + "-link", "--steps 2 --overwrite"));
    EXPECT_EQ(history(name + "-link").size(), 2U);
  }
  EXPECT_EQ(files("other"), other);
}

TEST_F(KeptWork, OverwriteStartsAfreshButNeverDeletesAnInput) {
  run(train("fresh", "--steps 3 --seed 1"));
  run(train("run", "--steps 5"));
  write_file(scratch_ / "run/notes.txt", "Mine.");
  const Files before = files("run");
  EXPECT_THAT(run(train("run", "--overwrite --model run/final"), 2), HasSubstr("would delete run/final"));
  EXPECT_THAT(run(train("run", "--overwrite --init-from run"), 2), HasSubstr("would delete"));
  run(train("run", "--overwrite --gpu-memory 1KiB"), 2);
  EXPECT_EQ(files("run"), before);

  run(train("run", "--steps 3 --seed 1 --overwrite"));
  expect_same_result("run", "fresh");
  EXPECT_THAT(checkpoints("run"), ElementsAre(3));
  EXPECT_EQ(read_file(scratch_ / "run/notes.txt"), "Mine.");
}

TEST_F(KeptWork, AModelThatWasPutIntoARunsFolderIsNotTheRuns) {
  const std::string constant = "--lr-schedule constant --steps ";
  run(train("other", "--steps 1 --seed 1"));
  run(train("stopped", "--stop-after 2"));
  run(train("ended", constant + "2"));
  fs::remove_all(scratch_ / "ended/final");
  for (const std::string out : {"stopped", "ended"}) fs::copy(scratch_ / "other/final", scratch_ / out / "final");
  EXPECT_THAT(run(train("stopped"), 2), HasSubstr("final was not written by this run"));
  EXPECT_THAT(run(train("ended", constant + "4"), 2), HasSubstr("final was not written by this run"));
}

TEST_F(KeptWork, ARunWithoutCheckpointsStartsAgainOnlyAsItself) {
  run(train("run", "--steps 2 --no-save"));
  run(train("run", "--steps 2 --no-save"));
  EXPECT_THAT(run(train("run", "--steps 2 --no-save --lr 0.5"), 2), HasSubstr("--lr was 0.003"));
  EXPECT_EQ(history("run").size(), 2U);
}

TEST_F(KeptWork, AFinishedRunKnowsWhatItStartedFrom) {
  for (const std::string seed : {"1", "2"}) run(train("start" + seed, "--steps 1 --seed " + seed));
  run(train("run", "--steps 2 --init-from start1"));
  const Files before = files("run");
  EXPECT_THAT(run(train("run", "--steps 2 --init-from start2"), 2), HasSubstr("--init-from was"));
  EXPECT_THAT(run(train("run", "--steps 2"), 2), HasSubstr("--init-from was"));
  EXPECT_THAT(run(train("run", "--steps 2 --init-from start1")), HasSubstr("finished already"));
  EXPECT_EQ(files("run"), before);

  run(train("stopped", "--init-from start2 --stop-after 2"));
  run(train("stopped", "--init-from start1"), 2);
  fs::remove_all(scratch_ / "start2");
  EXPECT_THAT(run(train("stopped", "--init-from start2")), HasSubstr("Resuming"));
}

TEST_F(KeptWork, WhatAppearsDuringARunOrBesideAnOldOneIsMovedAside) {
  run(train("other", "--steps 1 --seed 1"));
  run(train("run", "--stop-after 2"));
  fs::remove(scratch_ / "run/.spillway-run.json");
  fs::copy(scratch_ / "other/final", scratch_ / "run/final");
  run(train("run", "--stop-after 3"));
  run(train("run"));
  EXPECT_TRUE(files("run/final.kept") == files("other/final"));
}

TEST_F(KeptWork, LinksThatWouldLoseWorkAreRefusedAtTheStart) {
  run(train("run", "--steps 1"));
  fs::create_directory(scratch_ / "linked");
  for (const char* name : {"config.json", "model.safetensors"})
    fs::create_symlink(scratch_ / "run/final" / name, scratch_ / "linked" / name);
  EXPECT_THAT(run(train("run", "--model linked --overwrite"), 2), HasSubstr("would delete"));
  fs::create_directory(scratch_ / "dangling");
  fs::create_symlink("../absent", scratch_ / "dangling/final");
  EXPECT_THAT(run(train("dangling"), 2), HasSubstr("link to nothing"));
}

TEST_F(KeptWork, AFinishedRunWritesALostAdapterAgain) {
  run(train("run", "--steps 2 --lora-rank 2"));
  const Files adapter = files("run/adapter");
  fs::remove_all(scratch_ / "run/adapter");
  run(train("run", "--steps 2 --lora-rank 2"));
  EXPECT_TRUE(files("run/adapter") == adapter);
}

TEST_F(KeptWork, ALaterStageKeepsTheStopTokensOfAnEarlierOne) {
  write_file(scratch_ / "model/generation_config.json", R"({"eos_token_id": [2, 7]})");
  run(train("first", "--steps 1"));
  fs::remove(scratch_ / "model/generation_config.json");
  run(train("second", "--init-from first --stop-after 1"));
  run(train("second"));
  EXPECT_THAT(read_file(scratch_ / "second/final/generation_config.json"), HasSubstr("7"));
}

TEST_F(KeptWork, AdviceToResumeLeavesOutOverwrite) {
  EXPECT_THAT(run(train("run", "--overwrite --stop-after 1")), HasSubstr("without --overwrite and --stop-after 1"));
}

TEST_F(KeptWork, StopEndsOneRunWithACheckpoint) {
  EXPECT_THAT(run("stop run", 2), HasSubstr("no run is using"));
  LiveProgram program(scratch_.path(), train("run", "--steps 1000000"));
  ASSERT_TRUE(program.run_until([&] { return program.output().find("step 1/") != std::string::npos; }));
  run("stop run");
  EXPECT_THAT(checkpoints("run"), ElementsAre(std::ssize(history("run"))));
  EXPECT_EQ(program.exit_status(), 1);
}

using Failures = RunFolderTest;

TEST_F(Failures, ADivergedRunSaysSoAndKeepsItsLastGoodCheckpoint) {
  const std::string saving =
      "--optimizer sgd --lr-schedule constant --warmup 0 --save-every 1 --keep-last 1 --steps 8 ";
  for (const std::string rate : {"1000", "1e6", "1e30"}) {  // A loss that is large, that of guessing, and not finite.
    run(train(rate, saving + "--stop-after 3"));
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_THAT(run(train(rate, saving + "--allow-change lr --lr " + rate), 1),
                  AllOf(HasSubstr("diverged"), HasSubstr("checkpoints/step-3")));
      EXPECT_THAT(checkpoints(rate), ElementsAre(3));
      EXPECT_FALSE(fs::exists(scratch_ / rate / "final"));
    }
    run(train(rate, saving));
    EXPECT_TRUE(fs::exists(scratch_ / rate / "final"));
  }
}

TEST_F(Failures, ALastUpdateThatRuinsTheModelIsNoticed) {
  EXPECT_THAT(run(train("run", "--steps 1 --warmup 0 --lr 100"), 1), HasSubstr("diverged"));
  run("inspect run/diverged --verify");
}

TEST_F(Failures, WeightsThatBlewUpAndSettledAtGuessingAreNoSuccess) {
  for (const std::string flags : {"--lr 1000", "--lr 1e4 --from-scratch", "--lr 100 --lora-rank 4"}) {
    EXPECT_THAT(run(train("run", "--overwrite --steps 10 --warmup 0 " + flags), 1), HasSubstr("diverged"));
  }
}

TEST_F(Failures, ARunThatSkipsEveryStepHasFailed) {
  EXPECT_THAT(run(train("run", "--steps 3 --precision fp16 --loss-scale 1e20"), 1),
              AllOf(HasSubstr("every step was skipped"), HasSubstr("--loss-scale")));
  EXPECT_FALSE(fs::exists(scratch_ / "run/final"));
}

TEST_F(Failures, WhatUsersNameReachesTheTerminalAsText) {
  const std::string output = run(train("run", "--freeze \x1b[2J"), 2);
  EXPECT_THAT(output, AllOf(HasSubstr("\\u001b[2J"), testing::Not(HasSubstr("\x1b"))));
}

}  // namespace
}  // namespace spillway::test
