// Settings that people bring from other trainers.

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/io/json.h"
#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

using ::testing::AllOf;
using ::testing::DoubleEq;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class FamiliarSettings : public RunFolderTest {
 protected:
  // With no length and no sequence length of its own.
  static std::string plain(const std::string& flags) {
    return "train --device cpu --model model --data rows.jsonl --no-pack " + flags;
  }
};

TEST_F(FamiliarSettings, WarmupIsStepsOrAShare) {
  for (const std::string warmup : {"2", "0.5", "30%"}) {
    run(train(warmup, "--no-save --steps 4 --lr-schedule constant --lr 0.002 --warmup " + warmup));
    EXPECT_THAT(column(warmup, "lr"), ElementsAre(DoubleEq(0.001), DoubleEq(0.002), DoubleEq(0.002), DoubleEq(0.002)));
  }
  for (const std::string warmup : {"2.5", "100%"})
    EXPECT_THAT(run(train("run", "--warmup " + warmup), 2), HasSubstr("--warmup"));
}

TEST_F(FamiliarSettings, EpochsMayBeAFractionAlsoAcrossAResume) {
  run(plain("--batch 2 --epochs 0.5 --out half"));
  EXPECT_THAT(column("half", "epoch"), ElementsAre(1, 1));
  run(plain("--batch 2 --epochs 1.3 --out more --stop-after 5"));
  run(plain("--epochs 1.3 --out more"));
  EXPECT_THAT(column("more", "epoch"), ElementsAre(1, 1, 1, 1, 2, 2));
}

TEST_F(FamiliarSettings, AResumeKeepsItsRunsSequenceLength) {
  run(plain("--seq-len 32 --batch 2 --out whole"));
  run(plain("--seq-len 32 --batch 2 --out run --stop-after 1"));
  run(plain("--out run"));
  EXPECT_EQ(column("run", "tokens"), column("whole", "tokens"));
}

TEST_F(FamiliarSettings, AFewRowsArePlannedAsTheyAreAndARunOfAStepOrTwoSaysSo) {
  EXPECT_THAT(run(plain("--no-save --out run --seq-len 4096")),
              AllOf(HasSubstr("8 sequences of 256 tokens"), HasSubstr("only one step"), HasSubstr("--epochs")));
}

TEST_F(FamiliarSettings, OtherTrainersNamesAndConfigsPointToOurs) {
  EXPECT_THAT(run(train("run", "--learning-rate 1e-4"), 2), HasSubstr("is --lr;"));
  EXPECT_THAT(run(train("run", "--num_train_epochs=3"), 2), HasSubstr("is --epochs;"));
  write_file(scratch_ / "run.toml", "lora_r = 8\n");
  EXPECT_THAT(run(train("run", "--config run.toml"), 2), HasSubstr("is --lora-rank;"));
  for (const char* text : {"# Mine\nbase_model: Qwen/Qwen3-8B\nlora_r: 8\n", "{\n  \"lr\": 1\n}", "---\nlr: 1\n"}) {
    write_file(scratch_ / "config", text);
    EXPECT_THAT(run(train("run", "--config config"), 2),
                AllOf(HasSubstr("YAML or JSON"), HasSubstr("docs/migrating.md")));
  }
}

TEST_F(FamiliarSettings, KeepBestHoldsTheModelOfTheLeastHeldOutLossAcrossAResume) {
  const std::string flags = "--lr 0.02 --lr-schedule constant --warmup 0 --eval-split 0.3 --eval-every 2 ";
  run(train("run", flags + "--keep-best --stop-after 16"));
  run(train("run", flags + "--keep-best"));
  const std::vector<double> losses = column("run", "eval_loss");
  const auto least = std::min_element(losses.begin() + 1, losses.end());
  const int64_t step = 2 * (least - losses.begin());
  ASSERT_LT(step, 16) << "the rows must be overfitted";
  EXPECT_EQ(Json::read(scratch_ / "run/best.json")["eval_loss"].number(), *least);
  run(train("short", flags + fmt::format("--steps {}", step)));
  EXPECT_TRUE(files("run/best") == files("short/final"));
  EXPECT_THAT(run(train("none", "--keep-best"), 2), HasSubstr("--eval-split"));
}

}  // namespace
}  // namespace spillway::test
