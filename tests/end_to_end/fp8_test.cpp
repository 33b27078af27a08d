// --matmul fp8, as a process.

#include <gmock/gmock.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/io/safetensors_reader.h"
#include "tests/end_to_end/program_run.h"
#include "tests/support/table.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;

class Fp8Runs : public ::testing::Test {
 protected:
  Fp8Runs() {
    std::filesystem::copy(fixture("models/rows.jsonl"), folder_ / "rows.jsonl");
    write_file(folder_ / "experts/config.json",
               R"({"model_type": "qwen3_moe", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 128,
                   "moe_intermediate_size": 64, "num_hidden_layers": 3, "mlp_only_layers": [0, 1], "head_dim": 32,
                   "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 2})");
    write_file(folder_ / "gpt2/config.json",
               R"({"model_type": "gpt2", "vocab_size": 96, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 208,
                   "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})");
  }

  ProgramRun train(const std::string& flags) {
    const ProgramRun run =
        run_in(folder_, words("train --device cpu --data rows.jsonl --seq-len 208 --batch 4 --no-pack "
                              "--micro-batch 1 --optimizer sgd --warmup 0 --deterministic " +
                              flags));
    if (run.status != 0) fail("status {}: {}", run.status, run.err);
    return run;
  }

  std::vector<float> tensor(const std::string& run, const std::string& name) const {
    return SafetensorsReader(folder_ / run / "final/model.safetensors").read_all(name);
  }

  // How far one step of SGD in fp8 is from the same step with wide products, for its size.
  void expect_a_step_near_wide(const std::string& model, const std::vector<std::string>& meshes) {
    const std::string flags = "--from-scratch --steps 1 --max-grad-norm 0 --model " + model;
    train(flags + " --lr 1e-30 --out start");
    train(flags + " --lr 1 --out wide");
    const SafetensorsReader start(folder_ / "start/final/model.safetensors");
    for (const std::string& mesh : meshes) {
      train(flags + " --lr 1 --out fp8 --overwrite --matmul fp8 " + mesh);
      double worst = 0;
      for (const StoredTensor& stored : start.tensors()) {
        if (stored.shape.size() < 2) continue;
        const auto step_of = [&](const std::string& run) {
          Table step(tensor(run, stored.name));
          step.add_at(0, 0, Table(start.read_all(stored.name)), -1);
          return step;
        };
        const double distance = relative_distance(step_of("fp8"), step_of("wide"));
        EXPECT_LT(distance, 0.25) << stored.name << " with " << mesh;
        worst = std::max(worst, distance);
      }
      EXPECT_GT(worst, 0.02) << "nothing was rounded to fp8 with " << mesh;
    }
  }

  ScratchFolder folder_;
};

TEST_F(Fp8Runs, TransposedWeightsGetTheirGradients) { expect_a_step_near_wide("gpt2", {"--nproc 1"}); }

TEST_F(Fp8Runs, EveryKindOfParallelismTakesThem) {
  expect_a_step_near_wide("experts", {"--nproc 2 --tp 2 --sequence-parallel", "--nproc 2 --ep 2", "--nproc 2 --pp 2"});
}

TEST_F(Fp8Runs, ARunResumesWithOrWithoutThem) {
  train("--model experts --from-scratch --steps 1 --out base");
  for (const std::string flags : {"--out full", "--out adapted --lora-rank 4"}) {
    const std::string run = "--model base/final --steps 3 " + flags;
    train(run + " --stop-after 1 --matmul fp8");
    EXPECT_THAT(train(run + " --stop-after 2").err, HasSubstr("step 2/3"));
    EXPECT_THAT(train(run + " --matmul fp8").err, ::testing::Not(HasSubstr("step 2/3")));
  }
}

TEST_F(Fp8Runs, ALoraBaseIsMergedAsItWasStored) {
  train("--model experts --from-scratch --steps 1 --out base");
  train("--model base/final --steps 1 --lora-rank 4 --lr 1e-30 --matmul fp8 --out adapted");
  const std::string name = "model.layers.1.mlp.up_proj.weight";
  EXPECT_THAT(tensor("adapted", name), ::testing::Pointwise(::testing::FloatNear(1e-25), tensor("base", name)));
}

TEST_F(Fp8Runs, APlanPricesThemAndRefusesAnOlderCard) {
  write_file(folder_ / "wide/config.json", R"({"model_type": "llama", "num_hidden_layers": 4})");
  const auto plan = [&](const std::string& flags) {
    return run_in(folder_,
                  words("plan --json --model wide --batch 4 --lora-rank 16 --recompute none --micro-batch 4 " + flags));
  };
  const Json wide = Json::parse(plan("--machine h100").out, "a plan");
  const Json fp8 = Json::parse(plan("--machine h100 --matmul fp8").out, "a plan");
  EXPECT_LT(fp8["step_seconds"].positive(), 0.9 * wide["step_seconds"].positive());
  const ProgramRun refused = plan("--machine a100 --matmul fp8");
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("--matmul fp8 needs a GPU of compute capability 8.9"));
}

}  // namespace
}  // namespace spillway::test
