// Flags, config files, refusals and `spillway plan`, with the program as a process.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <regex>
#include <set>

#include "tests/end_to_end/program_run.h"
#include "tests/support/ranks.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;

class CommandLine : public ::testing::Test {
 protected:
  CommandLine() {
    for (const char* name : {"llama", "rows.jsonl"}) std::filesystem::copy(fixture("models") / name, folder_ / name);
    write_file(folder_ / "7b/config.json", R"({"model_type": "llama"})");
  }

  ProgramRun run(const std::string& line) const { return run_in(folder_, words(line)); }

  Json plan(const std::string& flags) const {
    const ProgramRun result = run("plan --json " + flags);
    EXPECT_EQ(result.status, 0) << result.err;
    return Json::parse(result.out, "the plan");
  }

  void expect_refusal(const std::string& line, const Words& parts) const {
    SCOPED_TRACE(line);
    const ProgramRun result = run(line);
    EXPECT_EQ(result.status, 2);
    EXPECT_EQ(result.out, "");
    for (const std::string& part : parts) EXPECT_THAT(result.err, HasSubstr(part));
    EXPECT_EQ(std::filesystem::remove_all(folder_ / "run"), 0);
  }

  // Trains for a step on two ranks, each with its own flags after the common ones.
  Outcome train_on_two_ranks(const Words& first, const Words& second) const {
    const Words all = {
        program_path(),         "train", "--device",      "cpu",       "--model", folder_ / "llama", "--data",
        folder_ / "rows.jsonl", "--out", folder_ / "run", "--seq-len", "208",     "--steps",         "1"};
    Words line = mpirun(1);
    for (const Words& part : {all, first, {":", "-n", "1"}, all, second})
      line.insert(line.end(), part.begin(), part.end());
    return Command(line, {"SPILLWAY_CACHE=" + (folder_ / "cache").string()}).wait();
  }

  ScratchFolder folder_;
};

constexpr const char* kTrain = "train --device cpu --model llama --data rows.jsonl --out run --seq-len 208 ";

TEST_F(CommandLine, HelpAndVersionGoToStandardOutput) {
  for (const auto& [line, text] : {std::pair("--help", "train"),
                                   {"--version", "spillway "},
                                   {"train --help", "--gpu-memory"},
                                   {"plan -h", "--json"}}) {
    const ProgramRun result = run(line);
    EXPECT_EQ(result.status, 0);
    EXPECT_THAT(result.out, HasSubstr(text));
  }
  expect_refusal("", {"Commands:"});
  expect_refusal("trian", {"'trian'", "Did you mean train?"});
}

TEST_F(CommandLine, ABadFlagIsRefusedWithItsNameAndValue) {
  const std::vector<std::pair<std::string, Words>> cases = {
      {"--gpu-memroy 1GiB", {"--gpu-memroy", "Did you mean --gpu-memory?"}},
      {"stray", {"'stray'"}},
      {"--steps", {"--steps"}},
      {"--batch 0", {"--batch", "'0'"}},
      {"--batch 2.5", {"--batch", "'2.5'"}},
      {"--steps 99999999999999999999", {"--steps", "99999999999999999999"}},
      {"--lr nan", {"--lr", "'nan'"}},
      {"--lr=-1", {"--lr", "'-1'"}},
      {"--adam-beta2 1", {"--adam-beta2", "'1'"}},
      {"--norm-type 0.5", {"--norm-type", "'0.5'"}},
      {"--gpu-memory lots", {"--gpu-memory", "lots"}},
      {"--offload-optim-frac 1.1", {"--offload-optim-frac", "'1.1'"}},
      {"--precision fp8", {"--precision", "fp8", "bf16"}},
      {"--precision bf16 --grad-dtype fp16", {"--grad-dtype fp16", "--precision bf16"}},
      {"--placement auto --offload-param-frac 1", {"--placement auto"}},
      {"--freeze nothing*", {"--freeze 'nothing*' matches no tensor"}},
      {"--freeze *", {"nothing to train"}},
      {"--random-data", {"--data", "--random-data"}}};
  for (const auto& [flags, parts] : cases) expect_refusal(kTrain + flags, parts);
  expect_refusal("plan --model ./absent --tp 2", {"does not divide 1 rank; 2 ranks would"});
  expect_refusal("plan --model llama --nproc 2 --ep 2", {"--ep 2", "has none"});
  expect_refusal("plan --model llama --machine abacus", {"--machine abacus", "h100", "doctor --save"});
  expect_refusal("plan --model llama --machine h100 --device cpu", {"--machine h100", "--device"});
  expect_refusal("train --device cpu --data rows.jsonl --out run", {"--model"});
  expect_refusal("train --device cpu --data rows.jsonl --model llama", {"--out"});
}

TEST_F(CommandLine, ABadFileIsRefusedBeforeTraining) {
  write_file(folder_ / "bad.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 96]}\n");
  expect_refusal(fmt::format("{}--data bad.jsonl", kTrain), {"bad.jsonl", "2", "96"});
  expect_refusal(fmt::format("{}--data absent.jsonl", kTrain), {"absent.jsonl"});
  expect_refusal(fmt::format("{}--model ./absent", kTrain), {"absent"});
  expect_refusal(fmt::format("{}--model 7b", kTrain), {"7b", "safetensors"});
  expect_refusal(fmt::format("{}--out rows.jsonl/run", kTrain), {"rows.jsonl/run"});
}

TEST_F(CommandLine, AConfigFileGivesFlagsAndTheCommandLineWins) {
  write_file(folder_ / "run.toml", R"(# Either spelling of a key, and tables only group them.
model = "llama"
data = 'rows.jsonl'
device = "cpu"
out = "run #1, again"
no-save = true
no_pack = true
no-shuffle = false
[optimizer]
lr = 0.25  # overridden
lr_schedule = "constant"
steps = 2
[memory]
gpu-memory = "64 MiB"
chunk-size = 4_000
freeze = [
  "lm_head.*",  # It's the largest.
  "*.bias",
]
)");
  const ProgramRun result = run("train --lr 0.125 --config run.toml");
  ASSERT_EQ(result.status, 0) << result.err;
  const std::vector<Json> lines = step_lines(folder_ / "run #1, again/metrics.jsonl");
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(lines[1]["lr"].number(), 0.125);
  EXPECT_FALSE(std::filesystem::exists(folder_ / "run #1, again/final"));

  const std::string flags =
      "--model llama --data rows.jsonl --no-pack --device cpu --gpu-memory 64MiB --chunk-size 4000";
  const auto bytes = [&](const std::string& given) { return plan(given)["device_bytes"].number(); };
  EXPECT_EQ(plan("--config run.toml")["chunk_size"].number(), 4000);
  EXPECT_EQ(bytes("--config run.toml"), bytes(flags + " --freeze lm_head.* --freeze *.bias"));
  EXPECT_LT(bytes("--config run.toml"), bytes("--config run.toml --freeze lm_head.*"));
}

TEST_F(CommandLine, AConfigFileMeansTheSameHoweverItWasSaved) {
  const auto lines = [](const char* end) { return fmt::format("# A comment.{0}chunk-size = 4000{0}", end); };
  std::string utf16 = "\xff\xfe";
  for (const char letter : lines("\r\n")) utf16 += {letter, '\0'};
  for (const std::string& text : {lines("\r"), lines("\r\n"), "\xef\xbb\xbf" + lines("\n"), utf16}) {
    write_file(folder_ / "run.toml", text);
    EXPECT_EQ(plan("--model llama --device cpu --config run.toml")["chunk_size"].number(), 4000) << text;
  }
}

TEST_F(CommandLine, AFaultInAConfigFileIsRefusedWithTheFileAndTheKey) {
  const std::vector<std::pair<std::string, Words>> cases = {
      {"wieght_decay = 0.1", {"'wieght_decay'", "Did you mean --weight-decay?"}},
      {"batch = \"many\"", {"batch", "'many'"}},
      {"no-pack = \"perhaps\"", {"no-pack", "perhaps"}},
      {"lr = [0.1, 0.2]", {"lr"}},
      {"lr = 0.1\n[later]\nlr = 0.2", {"lr"}},
      {"lr 0.1", {"lr"}},
      {"config = \"other.toml\"", {"'config'"}}};
  for (auto [text, parts] : cases) {
    SCOPED_TRACE(text);
    write_file(folder_ / "run.toml", text + "\n");
    parts.emplace_back("run.toml");
    expect_refusal(fmt::format("{}--config run.toml", kTrain), parts);
  }
  expect_refusal(fmt::format("{}--config absent.toml", kTrain), {"absent.toml"});
}

TEST_F(CommandLine, PlanNeedsOnlyAConfigAndAllocatesAndWritesNothing) {
  const ProgramRun result = run("plan --json --model 7b --machine h100 --batch 4 --gpu-memory 40GiB --out run");
  ASSERT_EQ(result.status, 0) << result.err;
  const Json json = Json::parse(result.out, "the plan");
  EXPECT_EQ(json["parameters"].number(), 6738415616);
  EXPECT_LE(json["device_bytes"].number(), 40 * kGiB);
  EXPECT_GT(json["device_bytes"].number() + json["host_bytes"].number(), 12 * json["parameters"].number());
  EXPECT_GT(json["state_bytes"].number(), 12 * json["parameters"].number());
  EXPECT_LT(json["state_bytes"].number(), json["device_bytes"].number() + json["host_bytes"].number());
  EXPECT_LT(json["min_device_bytes"].number(), json["device_bytes"].number());
  EXPECT_GT(json["step_seconds"].number(), 0);
  EXPECT_LT(result.peak_bytes, kGiB);
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder_.path())) names.insert(entry.path().filename());
  EXPECT_EQ(names, (std::set<std::string>{"7b", "llama", "rows.jsonl"}));
}

// The last stage needs the most, for the logits, and the first is refused first.
TEST_F(CommandLine, ThePipelinesRemedySuitsEveryStage) {
  write_file(folder_ / "wide/config.json", R"({"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 256000})");
  const std::string job = "--model wide --machine h100 --nproc 4 --pp 4 --batch 4 ";
  const auto remedy = [&](const std::string& flags, const char* pattern) {
    const ProgramRun refused = run("plan " + job + flags);
    std::smatch found;
    EXPECT_TRUE(std::regex_search(refused.err, found, std::regex(pattern))) << refused.err;
    return found.str(1);
  };
  const std::string budgets = remedy("--gpu-memory 1GiB", R"(It fits on this host with (--gpu-memory \w+))");
  EXPECT_LT(plan(job + budgets)["device_bytes"].number(), plan(job)["device_bytes"].number());
  const std::string budget = "--gpu-memory 16GiB --placement static ";
  EXPECT_LE(plan(job + budget + remedy(budget, "This would fit: ([^;]+);"))["device_bytes"].number(), 16 * kGiB);
}

TEST_F(CommandLine, RanksWithOtherFilesOrFlagsAreRefused) {
  write_file(folder_ / "other.jsonl", "{\"input_ids\": [1, 2, 3]}\n");
  for (const Words& other : {Words{"--data", folder_ / "other.jsonl"},
                             {"--eval-data", folder_ / "other.jsonl"},
                             {"--lr", "0.1"},
                             {"--steps", "2"}}) {
    const Outcome outcome = train_on_two_ranks({}, other);
    EXPECT_EQ(outcome.status, 2) << outcome.output;
    EXPECT_THAT(outcome.output, testing::AllOf(HasSubstr("the ranks differ: " + other[0]), HasSubstr("on rank 1")));
    EXPECT_FALSE(std::filesystem::exists(folder_ / "run/final"));
  }
}

TEST_F(CommandLine, RanksStartFromOneCheckpointOrFromCopiesOfIt) {
  for (const char* rate : {"0.1", "0.2"}) {
    ASSERT_EQ(run(kTrain + fmt::format("--steps 1 --save-every 1 --lr {0} --out {0}", rate)).status, 0);
  }
  const auto from = [&](const char* name) { return Words{"--init-from", folder_ / name}; };
  for (const Words& other : {from("0.2"), Words{}}) {
    const Outcome outcome = train_on_two_ranks(from("0.1"), other);
    EXPECT_EQ(outcome.status, 2) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr("the ranks differ: the start"));
  }
  std::filesystem::copy(folder_ / "0.1", folder_ / "copy", std::filesystem::copy_options::recursive);
  const Outcome outcome = train_on_two_ranks(from("0.1"), from("copy"));
  EXPECT_EQ(outcome.status, 0) << outcome.output;
}

TEST_F(CommandLine, WhatDoesNotFitIsRefusedBeforeAnythingIsAllocated) {
  for (const char* policy : {"auto", "static"}) {
    const ProgramRun result = run(fmt::format(
        "train --device cpu --model 7b --from-scratch --random-data --out run --batch 1 --seq-len 128 --steps 1 "
        "--no-save --gpu-memory 1GiB --host-memory 1GiB --placement {}",
        policy));
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, ::testing::ContainsRegex("needs [0-9.]+ GiB .* \\(--gpu-memory\\) is"));
    EXPECT_THAT(result.err, ::testing::ContainsRegex("of host memory for it, set by (free memory|the cgroup limit)"));
    EXPECT_LT(result.peak_bytes, kGiB);
    EXPECT_FALSE(std::filesystem::exists(folder_ / "run"));
  }
}

}  // namespace
}  // namespace spillway::test
