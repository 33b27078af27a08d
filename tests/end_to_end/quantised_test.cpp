// LoRA over a quantised base, and full training from one, as a process.

#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/io/safetensors_reader.h"
#include "tests/end_to_end/program_run.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

class QuantisedBase : public ::testing::Test {
 protected:
  QuantisedBase() {
    for (const char* name : {"llama", "rows.jsonl"}) fs::copy(fixture("models") / name, folder_ / name);
    fs::copy(fixture("quantised/llama"), folder_ / "nf4");
    write_file(folder_ / "experts/config.json",
               R"({"model_type": "qwen3_moe", "vocab_size": 96, "hidden_size": 64, "moe_intermediate_size": 128,
                   "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
                   "num_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.1})");
  }

  ProgramRun train(const std::string& flags) {
    return run_in(folder_, words("train --device cpu --data rows.jsonl --seq-len 208 --batch 8 --no-pack --steps 2 "
                                 "--adam-eps 1e-4 --deterministic " +
                                 flags));
  }

  // The adapter's values, one tensor after another.
  std::vector<float> adapt(const std::string& out, const std::string& flags) {
    succeed(train("--lora-rank 4 --lr 1e-2 --out " + out + " " + flags));
    const SafetensorsReader adapter(folder_ / out / "adapter/adapter_model.safetensors");
    std::vector<float> all;
    for (const StoredTensor& tensor : adapter.tensors()) {
      const std::vector<float> values = adapter.read_all(tensor.name);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  static ProgramRun succeed(const ProgramRun& run) {
    if (run.status != 0) fail("status {}: {}", run.status, run.err);
    return run;
  }

  ScratchFolder folder_;
};

TEST_F(QuantisedBase, FullTrainingStartsFromTheValuesAndExportsNoCodes) {
  succeed(train("--model nf4 --out full --optimizer sgd --lr 1e-30"));
  EXPECT_FALSE(Json::read(folder_ / "full/final/config.json")["quantization_config"].exists());
  const SafetensorsReader exported(folder_ / "full/final/model.safetensors");
  const SafetensorsReader values(fixture("quantised/llama_values.safetensors"));
  EXPECT_EQ(exported.tensors().size(), SafetensorsReader(folder_ / "llama/model.safetensors").tensors().size() + 1);
  for (const StoredTensor& tensor : values.tensors()) {
    EXPECT_EQ(exported.find(tensor.name)->shape, tensor.shape);
    EXPECT_THAT(exported.read_all(tensor.name), Pointwise(FloatNear(1e-25), values.read_all(tensor.name)));
  }
  succeed(run_in(folder_, words("export full --out later")));
  EXPECT_TRUE(read_file(folder_ / "later/model.safetensors") == read_file(folder_ / "full/final/model.safetensors"));
  EXPECT_THAT(adapt("coded", "--model nf4"), Pointwise(FloatNear(1e-5), adapt("plain", "--model later")));
}

TEST_F(QuantisedBase, AMergeAddsToTheValuesThatTrainingSaw) {
  for (const std::string codes : {"nf4", "fp8"}) {
    const std::string flags = "--model llama --base-dtype " + codes;
    succeed(train(flags + " --lora-rank 4 --optimizer sgd --lr 1e-30 --out " + codes + "-still"));
    succeed(run_in(folder_, words("export " + codes + "-still --out " + codes + "-merged")));
    const std::vector<float> coded = adapt(codes + "-coded", flags);
    EXPECT_THAT(coded, Pointwise(FloatNear(1e-5), adapt(codes + "-plain", "--model " + codes + "-merged")));
    EXPECT_THAT(coded, testing::Not(Pointwise(FloatNear(1e-4), adapt(codes + "-exact", "--model llama"))));
  }
}

TEST_F(QuantisedBase, NeitherPlacementNorAResumeChangesABit) {
  const std::string flags = "--model nf4 --precision bf16 --micro-batch 4 --placement static ";
  const std::vector<float> resident = adapt("resident", flags);
  const std::string offloaded =
      flags + "--offload-param-frac 1 --offload-optim-frac 1 --chunk-size 2000 --recompute all";
  succeed(train("--lora-rank 4 --lr 1e-2 --out offloaded --stop-after 1 " + offloaded));
  EXPECT_EQ(adapt("offloaded", offloaded), resident);
  EXPECT_EQ(adapt("on-disk", offloaded + " --offload-dir spill --offload-disk-frac 1"), resident);
}

TEST_F(QuantisedBase, RanksShareARandomBaseAsCodes) {
  for (const std::string codes : {"nf4", "fp8"}) {
    const std::string flags = "--model experts --from-scratch --balance-loss 0 --base-dtype " + codes;
    const std::vector<float> alone = adapt(codes + "-alone", flags);
    for (const char* layout : {"--zero 3", "--tp 2", "--ep 2"}) {
      EXPECT_THAT(adapt(codes + "-ranks", flags + " --overwrite --nproc 2 " + layout),
                  Pointwise(FloatNear(2e-5), alone))
          << codes << layout;
    }
  }
}

TEST_F(QuantisedBase, ALayersExpertsMayDifferInTheirCodes) {
  write_file(folder_ / "experts/config.json", read_file(folder_ / "experts/config.json").insert(1, R"(
      "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["layers.1.mlp.experts.2"]},)"));
  const std::string flags = "--model experts --from-scratch --balance-loss 0";
  const std::vector<float> alone = adapt("alone", flags);
  EXPECT_THAT(adapt("shards", flags + " --nproc 2 --zero 3"), Pointwise(FloatNear(2e-5), alone));
  EXPECT_THAT(adapt("halves", flags + " --nproc 2 --tp 2"), Pointwise(FloatNear(2e-5), alone));
  EXPECT_THAT(train(flags + " --lora-rank 4 --out whole --nproc 2 --ep 2").err, HasSubstr("with --ep"));
}

TEST_F(QuantisedBase, APlanNeedsOnlyTheConfig) {
  const std::string model = R"({"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 128)";
  write_file(folder_ / "plain/config.json", model + "}");
  write_file(folder_ / "coded/config.json", model + R"(, "quantization_config": {"quant_method": "fp8"}})");
  const auto bytes = [&](const std::string& flags) {
    const std::string plan =
        "plan --json --device cpu --precision bf16 --lora-rank 1 --batch 1 --seq-len 8 "
        "--gpu-memory 8GiB --host-memory 8GiB --placement static --model ";
    return Json::parse(succeed(run_in(folder_, words(plan + flags))).out, "plan")["device_bytes"].number();
  };
  EXPECT_EQ(bytes("coded"), bytes("plain --base-dtype fp8"));
  EXPECT_LT(bytes("plain --base-dtype nf4"), bytes("coded"));
  EXPECT_LT(bytes("coded"), 0.75 * bytes("plain"));
}

TEST_F(QuantisedBase, RefusesWhatItCannotHold) {
  const auto refusal = [&](const std::string& flags) {
    const ProgramRun run = train("--out run " + flags);
    EXPECT_EQ(run.status, 2) << flags;
    return run.err;
  };
  EXPECT_THAT(refusal("--model llama --base-dtype nf4"), HasSubstr("add --lora-rank"));
  EXPECT_THAT(refusal("--model nf4 --base-dtype fp8 --lora-rank 4"), HasSubstr("already quantised, as nf4"));
  EXPECT_THAT(refusal("--model nf4 --lora-rank 4 --nproc 2 --tp 2"), HasSubstr("o_proj.weight into runs of 16"));
  succeed(train("--out run --model llama --base-dtype nf4 --lora-rank 4 --stop-after 1"));
  EXPECT_THAT(refusal("--model llama --base-dtype fp8 --lora-rank 4"), HasSubstr("trained with --base-dtype nf4"));
}

}  // namespace
}  // namespace spillway::test
