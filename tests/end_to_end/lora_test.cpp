// `spillway train --lora-rank` as a process: its two exports, resuming, ranks and refusals.

#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/io/safetensors_reader.h"
#include "tests/end_to_end/program_run.h"

namespace spillway::test {
namespace {

using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr const char* kAdapterFile = "/adapter_model.safetensors";

class LoraCommand : public ::testing::Test {
 protected:
  LoraCommand() {
    for (const char* name : {"qwen2", "rows.jsonl"}) std::filesystem::copy(fixture("models") / name, folder_ / name);
  }

  ProgramRun train(const std::string& flags) {
    return run_in(folder_, words("train --device cpu --model qwen2 --data rows.jsonl --seq-len 208 --batch 8 --no-pack "
                                 "--steps 3 --lr 1e-2 --adam-eps 1e-4 --deterministic --lora-rank 4 " +
                                 flags));
  }

  static void succeed(const ProgramRun& run) {
    if (run.status != 0) fail("status {}: {}", run.status, run.err);
  }

  ScratchFolder folder_;
};

TEST_F(LoraCommand, TheMergedModelIsTheBasePlusTheAdapter) {
  succeed(train("--out run --lora-alpha 12"));
  const Json config = Json::read(folder_ / "run/adapter/adapter_config.json");
  EXPECT_EQ(config["r"].number(), 4);
  EXPECT_EQ(config["lora_alpha"].number(), 12);
  const SafetensorsReader base(folder_ / "qwen2/model.safetensors");
  const SafetensorsReader merged(folder_ / "run/final/model.safetensors");
  const SafetensorsReader adapter(folder_ / "run/adapter/adapter_model.safetensors");
  EXPECT_EQ(merged.tensors().size(), base.tensors().size());
  EXPECT_EQ(adapter.tensors().size(), 2 * 2 * 7);
  for (const StoredTensor& tensor : base.tensors()) {
    std::vector<float> sum = base.read_all(tensor.name);
    if (tensor.name.ends_with("_proj.weight")) {
      const std::string stem = "base_model.model." + tensor.name.substr(0, tensor.name.rfind('.'));
      const std::vector<float> a = adapter.read_all(stem + ".lora_A.weight");
      const std::vector<float> b = adapter.read_all(stem + ".lora_B.weight");
      const int64_t cols = tensor.shape[1];
      for (int64_t i = 0; i < std::ssize(sum); ++i) {
        for (int k = 0; k < 4; ++k) sum[i] += 3 * b[i / cols * 4 + k] * a[k * cols + i % cols];
      }
      EXPECT_NE(sum, base.read_all(tensor.name));
    }
    EXPECT_THAT(merged.read_all(tensor.name), Pointwise(FloatNear(1e-6), sum)) << tensor.name;
  }
}

TEST_F(LoraCommand, AResumedRunAndItsCheckpointExportTheSameBytes) {
  succeed(train("--out whole"));
  succeed(train("--out run --stop-after 2"));
  EXPECT_THAT(train("--out run --lora-alpha 3").err, HasSubstr("--lora-alpha was 8 and is now 3"));
  succeed(train("--out run"));
  succeed(run_in(folder_, words("export run --out merged")));
  succeed(run_in(folder_, words("export run --out alone --adapter")));
  EXPECT_TRUE(read_file(folder_ / "merged/model.safetensors") == read_file(folder_ / "whole/final/model.safetensors"));
  for (const std::string file : {kAdapterFile, "/adapter_config.json"}) {
    EXPECT_TRUE(read_file(folder_ / ("alone" + file)) == read_file(folder_ / ("whole/adapter" + file))) << file;
  }
}

TEST_F(LoraCommand, RanksTrainTheSameAdapterUnderDropout) {
  const std::string flags = "--overwrite --lora-dropout 0.25 ";
  succeed(train(flags + "--out one"));
  const SafetensorsReader one(folder_ / "one/adapter/adapter_model.safetensors");
  for (const std::string layout : {"--zero 3", "--pp 2", "--tp 2", "--tp 2 --sequence-parallel"}) {
    succeed(train(flags + "--out two --nproc 2 " + layout));
    const SafetensorsReader two(folder_ / "two/adapter/adapter_model.safetensors");
    for (const StoredTensor& tensor : one.tensors()) {
      EXPECT_THAT(two.read_all(tensor.name), Pointwise(FloatNear(1e-5), one.read_all(tensor.name))) << layout;
    }
  }
}

TEST_F(LoraCommand, DropoutChangesTheResultAndRecomputationDoesNot) {
  const auto adapter = [&](const std::string& flags) {
    succeed(train("--out run --overwrite --precision bf16 --micro-batch 3 " + flags));
    return read_file(folder_ / "run/adapter/adapter_model.safetensors");
  };
  const std::string kept = adapter("--lora-dropout 0.25 --recompute none");
  EXPECT_TRUE(adapter("--lora-dropout 0.25 --recompute all --offload-param-frac 1") == kept);
  EXPECT_FALSE(adapter("--recompute none") == kept);
}

TEST_F(LoraCommand, NamingATiedHeadTrainsItWithTheEmbedding) {
  succeed(train("--out run --lora-target q_proj,v_proj --lora-modules-to-save lm_head"));
  const Json config = Json::read(folder_ / "run/adapter/adapter_config.json");
  EXPECT_TRUE(config["ensure_weight_tying"].boolean());
  EXPECT_EQ(config["modules_to_save"].items(2).size(), 2);
  EXPECT_EQ(config["target_modules"].items(9).size(), 4);
  const SafetensorsReader adapter(folder_ / "run/adapter/adapter_model.safetensors");
  const std::vector<float> table =
      SafetensorsReader(folder_ / "run/final/model.safetensors").read_all("model.embed_tokens.weight");
  EXPECT_EQ(adapter.read_all("base_model.model.lm_head.weight"), table);
  EXPECT_EQ(adapter.read_all("base_model.model.model.embed_tokens.weight"), table);
  EXPECT_NE(SafetensorsReader(folder_ / "qwen2/model.safetensors").read_all("model.embed_tokens.weight"), table);
}

TEST_F(LoraCommand, RefusesWhatItCannotDo) {
  EXPECT_THAT(train("--out run --lora-target qq_proj").err, HasSubstr("--lora-target 'qq_proj' matches no"));
  EXPECT_THAT(train("--out run --lora-modules-to-save score").err, HasSubstr("'score' matches no module"));
  EXPECT_THAT(train("--out run --merge --no-merge").err, HasSubstr("leave out one"));
  for (const std::string flag : {"--lora-alpha 3", "--lora-rslora", "--lora-dropout 0.1", "--no-merge"})
    EXPECT_THAT(run_in(folder_, words("plan --model qwen2 " + flag)).err, HasSubstr("need --lora-rank"));
  EXPECT_FALSE(std::filesystem::exists(folder_ / "run"));
}

}  // namespace
}  // namespace spillway::test
