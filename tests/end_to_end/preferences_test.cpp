#include <fmt/format.h>

#include <cmath>

#include "optim/run/driven_session.h"
#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

using ::testing::HasSubstr;

class Dpo : public RunFolderTest {
 protected:
  Dpo() {
    write_file(scratch_ / "pairs.jsonl", pairs(0, 6));
    write_file(scratch_ / "others.jsonl", pairs(6, 9));
  }

  static std::vector<int32_t> prompt(int pair) { return {20 + pair, 3, 30 - pair}; }
  static std::vector<int32_t> answer(int pair, bool chosen) {
    return std::vector<int32_t>(1 + pair % 3, chosen ? 5 : 9);
  }

  static std::string pairs(int first, int end) {
    std::string text;
    for (int pair = first; pair < end; ++pair) {
      text += fmt::format(R"({{"prompt_ids": [{}], "chosen_ids": [{}], "rejected_ids": [{}]}})",
                          fmt::join(prompt(pair), ","), fmt::join(answer(pair, true), ","),
                          fmt::join(answer(pair, false), ",")) +
              "\n";
    }
    return text;
  }

  static std::string dpo(const std::string& out, const std::string& flags = "") {
    return train(out, "--loss dpo --dpo-beta 0.3 --data pairs.jsonl --steps 6 --warmup 0 " + flags);
  }

  // How much likelier a model finds the chosen answer than the rejected one.
  double lead(const std::string& model, int pair) const {
    DrivenSession session({.model = scratch_ / model, .seq_len = 8, .batch = 1, .device = DeviceKind::kCpu},
                          [](const std::string&) {});
    const auto log_probability = [&](bool chosen) {
      std::vector<int32_t> ids = prompt(pair);
      std::vector<float> weights(ids.size() - 1);
      for (const int32_t id : answer(pair, chosen)) ids.push_back(id);
      weights.resize(ids.size() - 1, 1);
      const Datum datum{std::span(ids).first(weights.size()), std::span(ids).subspan(1), weights};
      return -session.forward({&datum, 1}).loss;
    };
    return log_probability(true) - log_probability(false);
  }
};

TEST_F(Dpo, LearnsAPreferenceAndMeasuresItAgainstTheFirstModel) {
  run(dpo("run", "--eval-data others.jsonl"));
  EXPECT_NEAR(column("run", "loss").front(), std::log(2), 1e-6);
  double loss = 0;
  double margin = 0;
  for (int pair = 6; pair < 9; ++pair) {
    const double gain = 0.3 * (lead("run/final", pair) - lead("model", pair));
    margin += gain / 3;
    loss += std::log(1 + std::exp(-gain)) / 3;
  }
  EXPECT_GT(margin, 0.3);
  EXPECT_NEAR(column("run", "eval_reward_margin").back(), margin, 1e-4);
  EXPECT_NEAR(column("run", "eval_loss").back(), loss, 1e-4);
  EXPECT_EQ(column("run", "eval_reward_accuracy").back(), 1);
}

// Under SGD a small step lowers the loss of its own batch by the rate times the squared norm.
TEST_F(Dpo, TheGradientIsThatOfTheLoss) {
  run(dpo("run", "--batch 6 --optimizer sgd --lr 0.001 --lr-schedule constant --max-grad-norm 0"));
  const std::vector<double> losses = column("run", "loss");
  EXPECT_NEAR((losses[4] - losses[5]) / (0.001 * std::pow(column("run", "grad_norm")[4], 2)), 1, 0.03);
}

TEST_F(Dpo, AResumeStillComparesWithTheFirstModelAlsoOnNewPairs) {
  for (const std::string lora : {"", "--lora-rank 2 "}) {
    run(dpo("whole", lora + "--eval-data others.jsonl"));
    run(dpo("run", lora + "--stop-after 2"));
    EXPECT_THAT(run(dpo("run", lora + "--stop-after 4")), testing::Not(HasSubstr("Scoring")));
    EXPECT_THAT(run(dpo("run", lora + "--eval-data others.jsonl")), HasSubstr("Scoring"));
    EXPECT_EQ(column("run", "loss"), column("whole", "loss"));
    EXPECT_EQ(column("run", "eval_loss").back(), column("whole", "eval_loss").back());
    for (const char* out : {"run", "whole"}) fs::remove_all(scratch_ / out);
  }
}

TEST_F(Dpo, ARuinedModelIsNoSuccessHoweverItRanksThePairs) {
  write_file(scratch_ / "pairs.jsonl",
             R"({"prompt_ids": [20, 3], "chosen_ids": [5, 11, 40, 8], "rejected_ids": [9, 9, 9, 9, 9, 9, 9, 9]})");
  EXPECT_THAT(run(dpo("run", "--lr 100"), 1), HasSubstr("diverged"));
}

TEST_F(Dpo, NewPairsAreRefusedOnceTheFirstModelIsGone) {
  run(train("start", "--stop-after 1"));
  run(dpo("run", "--init-from start --stop-after 1"));
  run(train("start"));
  EXPECT_THAT(run(dpo("run", "--init-from start --eval-data others.jsonl"), 2), HasSubstr("started from"));
  run(dpo("run", "--init-from start"));
}

TEST_F(Dpo, ItsFlagsNeedEachOther) {
  EXPECT_THAT(run(train("run", "--dpo-beta 0.3"), 2), HasSubstr("--loss dpo"));
  EXPECT_THAT(run(train("run", "--data pairs.jsonl"), 2), HasSubstr("--loss dpo"));
}

}  // namespace
}  // namespace spillway::test
