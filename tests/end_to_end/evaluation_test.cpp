#include "optim/run/tensorboard.h"
#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class RunEvaluation : public RunFolderTest {
 protected:
  std::vector<int> evaluated_steps(const std::string& out) const {
    std::vector<int> steps;
    for (const std::string& line : history(out)) {
      if (line.find("eval_loss") == std::string::npos) continue;
      EXPECT_THAT(line, testing::Not(HasSubstr("\"loss\"")));
      steps.push_back(std::stoi(line.substr(line.find(' '))));
    }
    return steps;
  }
};

// Each step takes all the rows, so its loss is that of an evaluation just before it.
TEST_F(RunEvaluation, IsTheLossThatTheNextStepHasOnTheSameRows) {
  run(train("run", "--batch 8 --steps 4 --eval-data rows.jsonl --eval-every 1"));
  std::vector<double> evaluations = column("run", "eval_loss");
  EXPECT_LT(evaluations.back(), evaluations.front() - 0.01);
  evaluations.pop_back();
  EXPECT_THAT(evaluations, testing::Pointwise(testing::DoubleNear(1e-5), column("run", "loss")));

  run(train("uneven", "--steps 1 --eval-data rows.jsonl"));
  EXPECT_NEAR(column("uneven", "eval_loss")[0], evaluations[0], 1e-5) << "batches are weighted by their targets";
}

TEST_F(RunEvaluation, ComesFirstAtIntervalsAndLastOnceAndChangesNoBit) {
  const std::string flags = "--eval-data rows.jsonl --eval-every 7";
  run(train("plain"));
  run(train("whole", flags));
  EXPECT_THAT(evaluated_steps("whole"), ElementsAre(0, 7, 14, 20));
  EXPECT_TRUE(files("whole/final") == files("plain/final"));
  for (const char* stop : {" --stop-after 7", " --stop-after 9", ""}) run(train("parts", flags + stop));
  expect_same_result("parts", "whole");
}

TEST_F(RunEvaluation, ASplitIsNotTrainedOn) {
  run(train("all", "--batch 8 --steps 1"));
  run(train("split", "--batch 8 --eval-split 0.25"));
  EXPECT_EQ(column("split", "targets")[0] + column("split", "eval_targets")[0], column("all", "targets")[0]);
  EXPECT_THAT(evaluated_steps("split"), ElementsAre(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20));
}

TEST_F(RunEvaluation, FlagsThatCannotWorkAreRefused) {
  EXPECT_THAT(run(train("run", "--eval-every 2"), 2), HasSubstr("nothing to evaluate"));
  EXPECT_THAT(run(train("run", "--eval-split 0.5 --eval-data rows.jsonl"), 2), HasSubstr("not both"));
  EXPECT_THAT(run(train("run", "--eval-split 1"), 2), HasSubstr("between 0 and 1"));
  EXPECT_THAT(run(train("run", "--eval-data absent.jsonl"), 2), HasSubstr("absent.jsonl"));
  EXPECT_FALSE(std::filesystem::exists(scratch_ / "run"));
}

TEST_F(RunEvaluation, EventFilesHoldEachLossInRecordsWithChecksums) {
  // CRC-32C's check value is e3069283.
  EXPECT_EQ(record_checksum("123456789"), 0xc78ab0e5U);
  run(train("run", "--steps 3 --eval-split 0.25"));
  const Files events = files("run/tensorboard");
  ASSERT_THAT(events, ElementsAre(testing::Key(testing::StartsWith("events.out.tfevents."))));
  std::map<std::string, std::vector<double>> series;
  for (std::string_view rest = events.begin()->second; !rest.empty();) {
    const auto at = [&]<class T>(size_t position, T value) {
      rest.copy(reinterpret_cast<char*>(&value), sizeof(T), position);
      return value;
    };
    const std::string_view event = rest.substr(12, at(0, uint64_t{}));
    ASSERT_EQ(at(8, uint32_t{}), record_checksum(rest.substr(0, 8)));
    ASSERT_EQ(at(12 + event.size(), uint32_t{}), record_checksum(event));
    for (const std::string tag : {"train/loss\x15", "eval/loss\x15"}) {  // With the key of the float that follows.
      if (const size_t found = event.find(tag); found != std::string::npos) {
        series[tag].push_back(at(12 + found + tag.size(), float{}));
      }
    }
    rest.remove_prefix(16 + event.size());
  }
  EXPECT_THAT(series["train/loss\x15"], testing::Pointwise(testing::DoubleNear(1e-6), column("run", "loss")));
  EXPECT_THAT(series["eval/loss\x15"], testing::Pointwise(testing::DoubleNear(1e-6), column("run", "eval_loss")));
}

}  // namespace
}  // namespace spillway::test
