#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

using Resume = RunFolderTest;

// Step 7 is the first of the third epoch, and within the warm-up.
TEST_F(Resume, SevenAndThirteenStepsHaveTheBitsOfTwenty) {
  int index = 0;
  for (const std::string flags : {"", "--precision bf16 --no-master-weights --moments int8",
                                  "--precision fp16 --loss-scale 16777216", "--optimizer sgd --max-grad-norm 0"}) {
    SCOPED_TRACE(flags);
    const std::string whole = "whole" + std::to_string(++index);
    const std::string parts = "parts" + std::to_string(index);
    run(train(whole, flags));
    run(train(parts, flags + " --stop-after 7"));
    EXPECT_EQ(history(parts).size(), 7U);
    EXPECT_FALSE(fs::exists(scratch_ / parts / "final"));
    EXPECT_THAT(run(train(parts, flags + " --offload-optim-frac 0.5 --offload-param-frac 1 --recompute all")),
                HasSubstr("Resuming from " + parts + "/checkpoints/step-7"));
    expect_same_result(parts, whole);
  }
  EXPECT_LT(column("parts3", "loss_scale")[6], 16777216) << "the scale had backed off before the stop";
}

TEST_F(Resume, DropoutGoesOnAsItWould) {
  write_file(scratch_ / "model/config.json",
             R"({"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "vocab_size": 96,)"
             R"( "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1})");
  const std::string flags = "--from-scratch --eval-split 0.1";
  run(train("whole", flags));
  run(train("parts", flags + " --stop-after 7"));
  run(train("parts", flags + " --offload-optim-frac 1 --recompute all"));
  expect_same_result("parts", "whole");
  run("export parts --out exported");
  EXPECT_TRUE(files("exported") == files("whole/final"));
}

TEST_F(Resume, SavingChangesNoBitAndKeepsTheLast) {
  run(train("plain", "--save-every 0"));
  run(train("background", "--save-every 3 --keep-last 3"));
  run(train("waiting", "--save-every 4 --no-background-save"));
  run(train("timed", "--save-minutes 0.000001"));
  EXPECT_THAT(checkpoints("plain"), ElementsAre());
  EXPECT_THAT(checkpoints("background"), ElementsAre(20, 18, 15));
  EXPECT_THAT(checkpoints("waiting"), ElementsAre(20, 16));
  EXPECT_THAT(checkpoints("timed"), ElementsAre(20, 19));
  for (const char* out : {"background", "waiting", "timed"}) expect_same_result(out, "plain");
}

TEST_F(Resume, AFinishedRunSaysSoAndChangesNothing) {
  for (const auto& [out, flags] : {std::pair("kept", ""), std::pair("bare", "--save-every 0")}) {
    run(train(out, flags));
    const Files before = files(out);
    const fs::file_time_type written = fs::last_write_time(scratch_ / out / "final/model.safetensors");
    EXPECT_THAT(run(train(out, flags)), HasSubstr("finished already"));
    EXPECT_THAT(run(train(out, std::string(flags) + " --lr 0.1"), 2), HasSubstr("--lr was 0.003 and is now 0.1"));
    EXPECT_TRUE(files(out) == before);
    EXPECT_TRUE(fs::last_write_time(scratch_ / out / "final/model.safetensors") == written);
  }
}

TEST_F(Resume, AChangeThatNoStepWouldFollowIsRefused) {
  const std::string flags = "--lora-rank 4 --lr-schedule constant ";
  const std::string change = "--lora-alpha 32 --allow-change lora-alpha";
  run(train("run", flags));
  const Files before = files("run");
  EXPECT_THAT(run(train("run", flags + change), 2), AllOf(HasSubstr("--lora-alpha was"), HasSubstr("Raise --steps")));
  EXPECT_TRUE(files("run") == before);
  run(train("run", flags + change + " --steps 21"));
  run("export run --out merged");
  EXPECT_TRUE(files("merged") == files("run/final"));
}

TEST_F(Resume, ALostExportIsWrittenAgainWithoutTraining) {
  run(train("run"));
  fs::copy(scratch_ / "run", scratch_ / "copy", fs::copy_options::recursive);
  fs::remove_all(scratch_ / "run/final");
  EXPECT_THAT(run(train("run")), testing::Not(HasSubstr("tokens/s  ")));
  expect_same_result("run", "copy");
}

TEST_F(Resume, ARunAtAConstantRateCanBeExtendedButNotShortened) {
  run(train("whole", "--lr-schedule constant"));
  run(train("parts", "--lr-schedule constant --steps 8"));
  EXPECT_THAT(run(train("parts", "--lr-schedule constant --steps 5"), 2), HasSubstr("past the end"));
  run(train("parts", "--lr-schedule constant"));
  expect_same_result("parts", "whole");
}

TEST_F(Resume, OtherSettingsAreRefusedByName) {
  run(train("run", "--stop-after 2"));
  const std::string rows = read_file(scratch_ / "rows.jsonl");
  write_file(scratch_ / "fewer.jsonl", rows.substr(rows.find('\n') + 1));
  run("export run --out tuned");
  const Files before = files("run");
  for (const std::string flag : {"--data fewer.jsonl",   "--model tuned",    "--seed 1",           "--batch 4",
                                 "--seq-len 65",         "--no-pack=false",  "--no-shuffle",       "--precision bf16",
                                 "--no-master-weights",  "--moments bf16",   "--optimizer sgd",    "--lr 0.01",
                                 "--lr-schedule linear", "--warmup 2",       "--steps 21",         "--adam-beta1 0.8",
                                 "--adam-beta2 0.9",     "--adam-eps 0.001", "--weight-decay 0.1", "--max-grad-norm 2",
                                 "--norm-type inf",      "--freeze *.bias",  "--eval-split 0.2"}) {
    const std::string name = flag.substr(2, flag.find_first_of(" =") - 2);
    EXPECT_THAT(run(train("run", flag), 2),
                AllOf(HasSubstr("--" + name + " was"), HasSubstr("--allow-change " + name)));
  }
  EXPECT_THAT(run(train("run", "--allow-change rate"), 2), HasSubstr("rate names no setting"));
  EXPECT_TRUE(files("run") == before);

  fs::rename(scratch_ / "model", scratch_ / "moved");
  write_file(scratch_ / "spaced.jsonl", "\n" + rows);
  run(train("run", "--model moved --data spaced.jsonl --chunk-size 5000 --micro-batch 1 --gpu-memory 64MiB"));
  EXPECT_EQ(history("run").size(), 20U);
}

TEST_F(Resume, AnotherBatchGoesOnFromTheSameRow) {
  run(train("run", "--epochs 2 --stop-after 1"));
  run(train("run", "--epochs 2 --batch 2 --allow-change batch --allow-change steps"));
  EXPECT_THAT(column("run", "epoch"), ElementsAre(1, 1, 1, 1, 2, 2, 2, 2));
  const std::vector<double> tokens = column("run", "tokens");
  EXPECT_EQ(tokens[0] + tokens[1] + tokens[2] + tokens[3], tokens[4] + tokens[5] + tokens[6] + tokens[7]);
}

// With fresh moments and a fresh bias correction, step 2 is the first step of a new run from those weights.
TEST_F(Resume, WithoutMomentsItGoesOnAsANewRunFromTheWeightsWould) {
  const std::string flags = "--lr-schedule constant --warmup 0 --batch 8 --no-shuffle ";
  run(train("unsaved", flags + "--steps 4 --stop-after 1 --no-save-optimizer"));
  run(train("unloaded", flags + "--steps 4 --stop-after 1"));
  EXPECT_FALSE(fs::exists(scratch_ / "unsaved/checkpoints/step-1/exp_avg-00000.safetensors"));
  EXPECT_THAT(run(train("new", flags + "--steps 3 --init-from unloaded")), HasSubstr("Starting from the weights"));
  EXPECT_THAT(run(train("unsaved", flags + "--steps 4")), HasSubstr("start again from zero"));
  run(train("unloaded", flags + "--steps 4 --no-load-optimizer"));
  expect_same_result("unsaved", "unloaded");
  EXPECT_TRUE(files("new/final") == files("unsaved/final"));
}

// Moments of zero under an old bias correction would make steps several times too large.
TEST_F(Resume, UnfreezingGoesOnAsANewRunFromTheWeightsWould) {
  const std::string flags = "--lr-schedule constant --warmup 0 --batch 8 --no-shuffle ";
  run(train("run", flags + "--steps 6 --stop-after 3 --freeze *.q_proj.*"));
  run(train("new", flags + "--steps 3 --init-from run"));
  EXPECT_THAT(run(train("run", flags + "--steps 6 --allow-change freeze")), HasSubstr("start again from zero"));
  EXPECT_TRUE(files("new/final") == files("run/final"));
}

TEST_F(Resume, ACheckpointCanBeInsistedOn) {
  EXPECT_THAT(run(train("run", "--require-checkpoint"), 2), HasSubstr("run/checkpoints has none"));
  EXPECT_FALSE(fs::exists(scratch_ / "run"));
  run(train("run", "--stop-after 1"));
  run(train("run", "--require-checkpoint --stop-after 2"));
  EXPECT_THAT(checkpoints("run"), ElementsAre(2, 1));
}

TEST_F(Resume, ExportAndInspectNeedOnlyTheCheckpoint) {
  write_file(scratch_ / "model/chat_template.jinja", "{{ messages }}");
  run(train("run", "--precision bf16"));
  fs::remove_all(scratch_ / "model");
  run("export run/checkpoints/step-20 --out same");
  EXPECT_TRUE(files("same") == files("run/final"));
  EXPECT_TRUE(files("same").contains("chat_template.jinja"));
  run("export run --out sharded --export-dtype bf16 --max-shard-size 20KiB");
  EXPECT_THAT(run("inspect sharded --verify --tensors"),
              AllOf(HasSubstr("22,112 elements in 35 tensors"), HasSubstr("BF16"), HasSubstr("-00002-of-")));
  EXPECT_THAT(run("inspect run/checkpoints/step-20 --verify --tensors"),
              AllOf(HasSubstr("step 20, 22,112 parameters"), HasSubstr("every byte verifies"), HasSubstr("lm_head")));
}

TEST_F(Resume, ExportReplacesAModelOnlyOnRequest) {
  run(train("run"));
  run("export run --out earlier --export-dtype bf16");
  const Files original = files("earlier");
  EXPECT_THAT(run("export run --out earlier", 2), HasSubstr("--overwrite"));
  EXPECT_TRUE(files("earlier") == original);
  run("export run --out earlier --overwrite");
  EXPECT_TRUE(files("earlier") == files("run/final"));
}

// Every later release must pass this with the fixture as it is.
TEST_F(Resume, TheCheckpointOfVersionOneGoesOnAsItDid) {
  fs::copy(fixture("checkpoint_v1"), scratch_ / "v1", fs::copy_options::recursive);
  fs::copy(scratch_ / "v1/stopped", scratch_ / "run", fs::copy_options::recursive);
  run("inspect run --verify");
  run("export run --out exported");
  EXPECT_TRUE(files("exported").at("model.safetensors") == read_file(scratch_ / "v1/step-4.safetensors"));
  run("train --config v1/flags.toml --model run/checkpoints/step-4/model --data v1/rows.jsonl --out run");
  EXPECT_THAT(column("run", "loss"), testing::Pointwise(testing::DoubleNear(1e-4), column("v1/whole", "loss")));
  EXPECT_EQ(column("run", "tokens"), column("v1/whole", "tokens"));
}

}  // namespace
}  // namespace spillway::test
