#include <fmt/core.h>

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <set>

#include "runtime/host/files.h"
#include "tests/support/command.h"

namespace spillway {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;
using Words = std::vector<std::string>;

class Reports : public ::testing::Test {
 protected:
  // `line` is split at spaces, and `paths` follow as they are.
  std::string run(int status, std::string_view line, const Words& paths = {}) const {
    Words words = split_fields(line);
    if (words[0] != "doctor") words.insert(words.end(), {"--model", test::fixture("models/llama"), "--seq-len", "32"});
    words.insert(words.begin() + 1, {"--device", "cpu"});
    words.insert(words.begin(), test::program_path());
    words.insert(words.end(), paths.begin(), paths.end());
    const test::Outcome outcome = test::Command(words, {"SPILLWAY_CACHE=" + (folder_ / "cache").string()}).wait();
    EXPECT_EQ(outcome.status, status) << line << "\n" << outcome.output;
    return outcome.output;
  }

  static nlohmann::json json_in(const std::string& output) {
    const size_t begin = output.find("{\n");
    return nlohmann::json::parse(output.substr(begin, output.rfind("\n}") + 2 - begin));
  }

  test::ScratchFolder folder_;
  std::string out_ = folder_ / "a run";
};

TEST_F(Reports, TraceMeasuresRealStepsAndWritesOnlyItsTwoFiles) {
  const std::string text =
      run(0, "trace --batch 6 --micro-batch 1 --offload-optim-frac 1 --offload-param-frac 1", {"--out", out_});
  EXPECT_THAT(text, ContainsRegex("against the plan +\\+0.0%")) << "the arena is exactly as planned";
  EXPECT_THAT(text, ContainsRegex("\n  host +[0-9.]+% +[0-9.]+ +[0-9.]+ +[1-9]"));
  EXPECT_THAT(text, HasSubstr("typical of 2 to 5"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(out_), {}), 2);
  EXPECT_THAT(test::read_file(out_ + "/trace.html"), HasSubstr("\"measured\":true"));
  EXPECT_EQ(nlohmann::json::parse(test::read_file(out_ + "/trace.json"))["traceEvents"][0]["args"]["name"], "measured");
}

TEST_F(Reports, TraceCountsRoundsInLayerMajorOrder) {
  EXPECT_THAT(run(0, "trace --batch 7 --micro-batch 1 --layer-major 2 --steps 2"), HasSubstr("\n  round 4: "));
}

TEST_F(Reports, TraceWaitsForAStepThatUpdates) {
  // This scale overflows at first, and a skipped step leaves the next no update to finish.
  EXPECT_THAT(run(0, "trace --batch 1 --steps 2 --precision fp16 --loss-scale 1e9"),
              ContainsRegex("Step [1-9][0-9] is traced"));
}

TEST_F(Reports, TraceSaysWhenTheDataIsShortOfABatch) {
  const std::string rows = folder_ / "rows.jsonl";
  test::write_file(rows, "{\"input_ids\": [1, 2, 3, 4]}\n");
  EXPECT_THAT(run(0, "trace --batch 8 --micro-batch 1", {"--data", rows}), HasSubstr("short of --batch 8"));
  EXPECT_THAT(run(2, "tune --batch 8 --measure 1", {"--data", rows}), HasSubstr("too few to time"));
}

TEST_F(Reports, RefusalsNameTheFlagAndWriteNothing) {
  EXPECT_THAT(run(2, "trace --steps 1", {"--out", out_}), HasSubstr("--steps 1"));
  EXPECT_THAT(run(2, "trace --gpu-memory 1KiB", {"--out", out_}), HasSubstr("--gpu-memory"));
  EXPECT_THAT(run(2, "tune --gpu-memory 1KiB", {"--out", out_}), HasSubstr("--gpu-memory"));
  EXPECT_THAT(run(2, "tune --measure 1 --machine h100", {"--out", out_}), HasSubstr("--measure"));
  EXPECT_THAT(run(2, "tune --placement static", {"--out", out_}), HasSubstr("--placement"));
  EXPECT_THAT(run(2, "doctor --check"), HasSubstr("--check compares a GPU"));
  EXPECT_THAT(run(2, "doctor --pin 1000TiB"), HasSubstr("--pin"));
  EXPECT_THAT(run(2, "doctor", {"--save", out_ + "/machine.json"}), HasSubstr("--save"));
  EXPECT_FALSE(std::filesystem::exists(out_));

  test::write_file(out_, "a file");
  EXPECT_THAT(run(2, "trace", {"--out", out_}), HasSubstr("give --out a folder"));
  EXPECT_EQ(test::read_file(out_), "a file");
}

TEST_F(Reports, TunesBestFlagsGiveThePlanThatItPromised) {
  const std::string flags = " --json --batch 2 --gpu-memory 400KiB ";
  const nlohmann::json best = json_in(run(0, "tune" + flags, {"--out", out_}))["static"][0];
  EXPECT_GT(best["offload_optim_frac"], 0);
  const nlohmann::json plan = json_in(run(0, "plan" + flags + best["flags"].get<std::string>()));
  for (const char* key : {"device_bytes", "host_bytes", "step_seconds", "micro_batch"}) {
    EXPECT_EQ(plan[key], best[key]) << key;
  }
  EXPECT_THAT(test::read_file(out_ + "/tune.svg"), HasSubstr(best["flags"].get<std::string>()));
}

TEST_F(Reports, TuneTimesAutoAndTheBestFew) {
  const nlohmann::json result = json_in(run(0, "tune --json --batch 2 --gpu-memory 400KiB --measure 2 --steps 3"));
  const char* key = "measured_step_seconds";
  EXPECT_GT(result["auto"].at(key), 0);
  EXPECT_LE(result["static"][0].at(key), result["static"][1].at(key));
  EXPECT_FALSE(result["static"][2].contains(key));
}

TEST_F(Reports, TuneTimesZeroTwoAndZeroThreeOnSeveralRanks) {
  const nlohmann::json result =
      json_in(run(0, "tune --json --nproc 2 --batch 2 --measure 1 --steps 2", {"--out", out_}));
  const nlohmann::json& series = result["by_shard"];
  EXPECT_EQ(series.front()["shard_param_frac"], 0);
  EXPECT_EQ(series.back()["shard_param_frac"], 1);
  for (const nlohmann::json& timed : {result["auto"], result["static"][0], series.front(), series.back()}) {
    EXPECT_GT(timed.at("measured_step_seconds"), 0);
  }
  EXPECT_THAT(test::read_file(out_ + "/tune.svg"), HasSubstr("ZeRO-3"));
}

TEST_F(Reports, TraceHasAViewOfEachRank) {
  for (const char* layout : {"--zero 3", "--tp 2", "--pp 2"}) {
    const std::string text = run(0, fmt::format("trace --nproc 2 --batch 4 --steps 2 {}", layout), {"--out", out_});
    EXPECT_THAT(text, ContainsRegex("\n  rank 1[a-z1, ]* +[0-9.]+ ms")) << layout;
    EXPECT_EQ(text.find("Step on"), text.rfind("Step on")) << "one rank prints";
    EXPECT_THAT(test::read_file(out_ + "/trace.html"), HasSubstr("\"rank\":\"rank 1"));
    std::set<int> processes;
    const nlohmann::json perfetto = nlohmann::json::parse(test::read_file(out_ + "/trace.json"));
    for (const nlohmann::json& event : perfetto["traceEvents"]) processes.insert(event["pid"].get<int>());
    EXPECT_EQ(processes.size(), 4);
  }
}

TEST_F(Reports, DoctorsProfileServesTheOtherCommands) {
  const std::string profile = folder_ / "machine.json";
  const std::string text = run(0, "doctor", {"--save", profile});
  for (const char* part : {"vector unit", "NUMA node", "Cgroup limit", "Pinnable", "Free disk", "Python", "Advice"}) {
    EXPECT_THAT(text, HasSubstr(part));
  }
  EXPECT_EQ(json_in(run(0, "plan --json", {"--machine", profile}))["matrix_rate"],
            nlohmann::json::parse(test::read_file(profile))["rates"]["product_flops"]);
  EXPECT_THAT(run(0, "trace", {"--machine", profile, "--out", out_}), Not(HasSubstr("measured")));
  EXPECT_THAT(test::read_file(out_ + "/trace.html"), HasSubstr("\"measured\":false"));
}

}  // namespace
}  // namespace spillway
