// `spillway train` as a process: what it computes and what it leaves.

#include <gmock/gmock.h>

#include "runtime/io/safetensors_reader.h"
#include "tests/end_to_end/program_run.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;

// As the fixtures were trained.
constexpr const char* kRecipe =
    "--data rows.jsonl --seq-len 208 --batch 8 --steps 3 --lr 3e-3 --lr-schedule constant --warmup 0 --adam-beta2 0.95 "
    "--adam-eps 1e-4 --weight-decay 0.1 --max-grad-norm 0.1 --precision fp32";

class TrainCommand : public BackendTest {
 protected:
  TrainCommand() {
    for (const char* name : {"llama", "qwen2", "rows.jsonl"}) {
      std::filesystem::copy(fixture("models") / name, folder_ / name);
    }
  }

  ProgramRun run(const std::string& command, const std::string& flags, const ProgramSetting& setting = {}) {
    return run_in(folder_, words(fmt::format("{} --device {} {} {}", command, GetParam(), kRecipe, flags)), setting);
  }

  std::vector<Json> train(const std::string& out, const std::string& flags, const ProgramSetting& setting = {}) {
    const ProgramRun result = run("train", fmt::format("--out {} {}", out, flags), setting);
    if (result.status != 0) fail("train {} gave status {}: {}", flags, result.status, result.err);
    return step_lines(folder_ / out / "metrics.jsonl");
  }

  std::string exported(const std::string& out) const { return read_file(folder_ / out / "final/model.safetensors"); }

  ScratchFolder folder_;
};
ON_EACH_BACKEND(TrainCommand);

TEST_P(TrainCommand, LeavesTheMetricsAndTheModelOfTransformers) {
  for (const std::string family : {"llama", "qwen2"}) {
    const SafetensorsReader expected(folder_ / family / "expected.safetensors");
    const std::vector<Json> lines =
        train(family + "-run", "--offload-optim-frac 0.5 --chunk-size 4000 --model " + family);
    ASSERT_EQ(lines.size(), 3);
    for (int step = 0; step < 3; ++step) {
      const Json& line = lines[step];
      EXPECT_EQ(line["step"].number(), step + 1);
      EXPECT_NEAR(line["loss"].number(), expected.read_all("losses")[step], 1e-5);
      EXPECT_NEAR(line["grad_norm"].number() / expected.read_all("grad_norms")[step], 1, 1e-5);
      EXPECT_EQ(line["lr"].number(), 3e-3);
      EXPECT_EQ(line["tokens"].number(), 458);
      EXPECT_FALSE(line["skipped"].exists());
      for (const char* key : {"step_seconds", "device_peak_bytes", "host_peak_bytes"}) EXPECT_GT(line[key].number(), 0);
    }
    const SafetensorsReader model(folder_ / (family + "-run/final/model.safetensors"));
    EXPECT_EQ(model.tensors().size(), SafetensorsReader(folder_ / family / "model.safetensors").tensors().size());
    for (const StoredTensor& tensor : model.tensors()) {
      const Table trained(expected.read_all("adamw/" + tensor.name));
      EXPECT_EQ(mismatch(Table(model.read_all(tensor.name)), trained, {.absolute = 2e-6}), "") << tensor.name;
    }
  }
}

TEST_P(TrainCommand, TheExportLoadsAgainAndGivesTheNextStepsLoss) {
  const std::string flags = " --export-dtype fp32 --deterministic --no-shuffle --precision bf16";
  train("two", "--model qwen2 --steps 2" + flags);
  const double next = train("three", "--model qwen2 --no-save" + flags).at(2)["loss"].number();
  EXPECT_EQ(train("again", "--model two/final --steps 1 --no-save" + flags).at(0)["loss"].number(), next);
  EXPECT_FALSE(std::filesystem::exists(folder_ / "three/final"));
}

// The model is wide enough for its loops to be shared among threads.
TEST_P(TrainCommand, NeitherCoresNorPlacementChangeABit) {
  write_file(folder_ / "wide/config.json",
             R"({"model_type": "llama", "vocab_size": 96, "hidden_size": 128, "intermediate_size": 320,
                 "num_hidden_layers": 2, "num_attention_heads": 2})");
  const std::string flags = "--model wide --from-scratch --deterministic --precision bf16 --export-dtype fp32 ";
  train("all", flags);
  train("one", flags + "--offload-optim-frac 1", {.environment = {"OMP_NUM_THREADS=1"}, .one_cpu = true});
  train("far", flags + "--offload-optim-frac 0.5 --offload-param-frac 1 --shard-param-frac 1 --recompute all");
  train("seeded", flags + "--seed 1");
  EXPECT_TRUE(exported("one") == exported("all"));
  EXPECT_TRUE(exported("far") == exported("all"));
  EXPECT_FALSE(exported("seeded") == exported("all"));
}

TEST_P(TrainCommand, KeepsWithinTheLeastBudgetThatThePlanNames) {
  const ProgramRun planned = run("plan", "--model llama --json");
  ASSERT_EQ(planned.status, 0) << planned.err;
  const Json plan = Json::parse(planned.out, "the plan");
  const int64_t least = plan["min_device_bytes"].integer(1, INT64_MAX);
  EXPECT_LT(least, plan["device_bytes"].number());
  const Json last = train("lean", fmt::format("--model llama --gpu-memory {} --host-memory 2GiB", least)).at(2);
  EXPECT_LE(last["device_peak_bytes"].number(), least);
  EXPECT_LE(last["host_peak_bytes"].number(), 2 * kGiB);
  EXPECT_NEAR(last["loss"].number(), SafetensorsReader(folder_ / "llama/expected.safetensors").read_all("losses")[2],
              1e-5);
}

TEST_P(TrainCommand, ASkippedStepUsesUpItsNumberButNotItsLearningRate) {
  const std::vector<Json> lines =
      train("run", "--model llama --precision fp16 --loss-scale 4194304 --steps 12 --warmup 4 --no-save");
  ASSERT_EQ(lines.size(), 12);
  EXPECT_TRUE(lines.front()["skipped"].exists());
  EXPECT_FALSE(lines.back()["skipped"].exists());
  int updates = 0;
  for (const Json& line : lines) {
    EXPECT_NE(line["skipped"].exists(), line["grad_norm"].is_set());
    EXPECT_DOUBLE_EQ(line["lr"].number(), 3e-3 * std::min(updates + 1, 4) / 4);
    updates += line["skipped"].exists() ? 0 : 1;
  }
}

TEST_P(TrainCommand, AnEpochsLastStepMayBeShort) {
  const std::vector<Json> lines = train("run", "--model llama --no-pack --no-shuffle --batch 3 --epochs 2 --steps 99");
  std::vector<double> tokens;
  for (const Json& line : lines) tokens.push_back(line["tokens"].number());
  EXPECT_EQ(tokens, (std::vector<double>{13, 106, 339, 13, 106, 339}));
}

TEST_P(TrainCommand, FrozenTensorsAreExportedAsTheyWere) {
  train("run", "--model llama --freeze *.k_proj.* --freeze lm_head.weight --offload-param-frac 1");
  const SafetensorsReader before(folder_ / "llama/model.safetensors");
  const SafetensorsReader after(folder_ / "run/final/model.safetensors");
  for (const StoredTensor& tensor : before.tensors()) {
    const bool frozen = tensor.name.find("k_proj") != std::string::npos || tensor.name == "lm_head.weight";
    EXPECT_EQ(after.read_all(tensor.name) == before.read_all(tensor.name), frozen) << tensor.name;
  }
}

TEST_P(TrainCommand, ARunThatDivergesFailsWithStatusOneAndExportsNothing) {
  const ProgramRun result =
      run("train", "--model llama --out run --optimizer sgd --lr 1e30 --max-grad-norm 0 --steps 9");
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("not finite"));
  EXPECT_FALSE(step_lines(folder_ / "run/metrics.jsonl").empty());
  EXPECT_FALSE(std::filesystem::exists(folder_ / "run/final"));
}

}  // namespace
}  // namespace spillway::test
