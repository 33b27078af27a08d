// Adapters that PEFT saved, as tests/fixtures/lora/make_adapters.py made them: trained on, written again and merged.

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "runtime/io/json.h"
#include "runtime/io/safetensors_reader.h"
#include "runtime/io/safetensors_writer.h"
#include "tests/end_to_end/resume_support.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

constexpr const char* kWeights = "adapter_model.safetensors";
constexpr const char* kConfig = "adapter_config.json";

class PeftTest : public RunFolderTest {
 protected:
  // As `start`, with its model as `base`.
  void take(const std::string& name) {
    fs::copy(fixture("lora/adapters") / name, scratch_ / "start");
    fs::copy(fixture("models") / Json::read(scratch_ / "start" / kConfig)["base_model_name_or_path"].text(),
             scratch_ / "base");
  }

  // Over all the rows at once.
  static std::string steps(const std::string& out, const std::string& flags, int count = 1) {
    return fmt::format(
        "train --device cpu --deterministic --data rows.jsonl --seq-len 208 --batch 8 --no-pack --optimizer sgd --lr "
        "0.1 "
        "--lr-schedule constant --warmup 0 --max-grad-norm 0 --export-dtype fp32 --steps {} --out {} {}",
        count, out, flags);
  }
};

struct Case {
  std::string adapter;
  std::vector<std::string> layouts;

  friend void PrintTo(const Case& shown, std::ostream* out) { *out << shown.adapter; }
};

class PeftAdapters : public PeftTest, public testing::WithParamInterface<Case> {
 protected:
  PeftAdapters() { take(GetParam().adapter); }

  void expect_step_of_peft(const std::string& layout) {
    SCOPED_TRACE(layout);
    run(steps("run", "--overwrite --model base --init-from start " + layout));
    const SafetensorsReader expected(scratch_ / "start/after_step.safetensors");
    const SafetensorsReader written(scratch_ / "run/adapter" / kWeights);
    EXPECT_NEAR(column("run", "loss").at(0), std::stod(expected.metadata().at("loss")), 2e-5);
    ASSERT_EQ(written.tensors().size(), expected.tensors().size());
    for (const StoredTensor& tensor : expected.tensors()) {
      ASSERT_NE(written.find(tensor.name), nullptr) << tensor.name;
      EXPECT_EQ(written.find(tensor.name)->shape, tensor.shape) << tensor.name;
      EXPECT_THAT(written.read_all(tensor.name), Pointwise(FloatNear(2e-6), expected.read_all(tensor.name)))
          << tensor.name;
    }
  }
};

constexpr const char* kTensors = "--nproc 2 --tp 2";
constexpr const char* kSequences = "--nproc 2 --tp 2 --sequence-parallel";
constexpr const char* kExperts = "--nproc 2 --ep 2";
constexpr const char* kOffloaded = "--recompute all --offload-param-frac 1 --offload-optim-frac 1 --micro-batch 3";

INSTANTIATE_TEST_SUITE_P(
    Kinds, PeftAdapters,
    testing::Values(Case{"patterns", {kSequences, "--nproc 2 --zero 3"}}, Case{"usual_ranks", {kOffloaded, kSequences}},
                    Case{"tied", {kTensors, "--nproc 2 --pp 2"}}, Case{"untied", {kTensors}},
                    Case{"tied_rows", {kTensors, kSequences}},
                    Case{"experts_and_routers", {kOffloaded, kSequences, kExperts, "--nproc 4 --tp 2 --ep 2"}},
                    Case{"one_of_the_experts", {kTensors, kExperts}}, Case{"transposed_experts", {kTensors, kExperts}},
                    Case{"fused", {kTensors}}, Case{"delta", {kTensors}}, Case{"gpt2", {kTensors, kSequences}},
                    Case{"bert", {kTensors, kSequences}}),
    [](const auto& info) { return info.param.adapter; });

TEST_P(PeftAdapters, TakeTheStepThatPeftTakesInEveryLayout) {
  expect_step_of_peft("");
  for (const std::string& layout : GetParam().layouts) expect_step_of_peft(layout);
}

TEST_P(PeftAdapters, GiveOneLossAsCheckpointAdapterAndMergedModel) {
  run(steps("run", "--model base --init-from start --stop-after 1", 2));
  run("export run --out merged");
  run("export run --out alone --adapter");
  run("export alone --out of_adapter --export-dtype fp32");
  fs::remove_all(scratch_ / "start");
  run(steps("run", "--model base", 2));
  run("export run --out last");
  run("export run --out last_alone --adapter");
  EXPECT_TRUE(files("last") == files("run/final"));
  EXPECT_TRUE(files("last_alone") == files("run/adapter"));

  const double loss = column("run", "loss").at(1);
  EXPECT_GT(std::abs(loss - column("run", "loss").at(0)), 1e-4);
  for (const char* start : {"--model merged", "--model of_adapter", "--model base --init-from alone"}) {
    run(steps("next", fmt::format("--overwrite --no-save {}", start)));
    EXPECT_NEAR(column("next", "loss").at(0), loss, 1e-5) << start;
  }
}

class PeftRefusals : public PeftTest {
 protected:
  PeftRefusals() { take("patterns"); }

  std::string refusal(const std::string& flags = "") {
    std::string output = run(steps("run", "--model base --init-from start " + flags), 2);
    EXPECT_FALSE(fs::exists(scratch_ / "run/adapter"));
    return output;
  }

  void set_config(const std::string& key, const nlohmann::json& value) {
    nlohmann::json config = Json::read(fixture("lora/adapters/patterns") / kConfig).value();
    config[key] = value;
    write_file(scratch_ / "start" / kConfig, config.dump());
  }

  // Adds or replaces it.
  void set_tensor(const std::string& name, const Shape& shape, const std::vector<float>& values) {
    const SafetensorsReader original(fixture("lora/adapters/patterns") / kWeights);
    std::vector<StoredTensor> tensors = original.tensors();
    std::erase_if(tensors, [&](const StoredTensor& tensor) { return tensor.name == "base_model.model." + name; });
    tensors.push_back({"base_model.model." + name, "F32", shape});
    SafetensorsWriter writer(scratch_ / "start" / kWeights, tensors);
    for (const StoredTensor& tensor : tensors)
      writer.write(tensor.name, 0, &tensor == &tensors.back() ? values : original.read_all(tensor.name));
    writer.finish();
  }
};

TEST_F(PeftRefusals, NameWhatTheConfigAsksForAndSpillwayDoesNotDo) {
  const nlohmann::json settings = nlohmann::json::parse(R"({
      "peft_type": "IA3", "task_type": "SEQ_CLS", "use_dora": true, "bias": "all", "lora_bias": true,
      "init_lora_weights": "pissa", "layer_replication": [[0, 2]], "alora_invocation_tokens": [3],
      "a_later_idea": {"on": 1}, "lora_dropout": 1, "lora_alpha": -1, "target_modules": "(", "r": "two"})");
  for (const auto& [key, value] : settings.items()) {
    set_config(key, value);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(kConfig), HasSubstr(key + " is"))) << key;
  }
}

TEST_F(PeftRefusals, SpareKeysThatOnlySayHowItWasTrained) {
  set_config("runtime_config", {{"ephemeral_gpu_offload", false}});
  run(steps("offloaded", "--model base --init-from start"));
  set_config("unsloth_training_method", "qlora");
  run(steps("unsloth", "--model base --init-from start"));
  EXPECT_EQ(column("unsloth", "loss"), column("offloaded", "loss"));
}

TEST_F(PeftRefusals, NameATensorThatTheConfigOrTheModelDoesNotHave) {
  set_config("r", 4);
  EXPECT_THAT(refusal(), HasSubstr("the config asks for 4"));
  set_config("layers_to_transform", 0);
  EXPECT_THAT(refusal(), HasSubstr("layers.1.mlp.down_proj.lora_A.weight is not among the config's targets"));
  set_config("exclude_modules", {"q_proj"});
  EXPECT_THAT(refusal(), HasSubstr("q_proj.lora_A.weight is not among"));
  set_config("trainable_token_indices", {1, 2, 3, 96});
  EXPECT_THAT(refusal(), HasSubstr("token 96"));
  set_config("r", 2);
  set_tensor("model.embed_tokens.lora_embedding_A", {2}, {0, 0});
  EXPECT_THAT(refusal(), HasSubstr("lora_embedding_A is nothing that Spillway trains"));
  set_tensor("model.norm.weight", {2}, {0, 0});
  EXPECT_THAT(refusal(), HasSubstr("norm.weight has shape [2]"));
  set_tensor("model.norm.weight", {32}, std::vector<float>(32, NAN));
  EXPECT_THAT(refusal(), HasSubstr("norm.weight is not finite"));
  fs::rename(scratch_ / "start" / kWeights, scratch_ / "start/adapter_model.bin");
  EXPECT_THAT(refusal(), HasSubstr("as safetensors"));
}

TEST_F(PeftRefusals, SpareACopyOfTheBasesHeadOnlyIfItIsOne) {
  std::vector<float> head = SafetensorsReader(scratch_ / "base/model.safetensors").read_all("lm_head.weight");
  set_tensor("lm_head.weight", {96, 32}, head);
  run(steps("same", "--model base --init-from start"));
  head.back() += 1;
  set_tensor("lm_head.weight", {96, 32}, head);
  EXPECT_THAT(refusal(), HasSubstr("lm_head.weight differs from the model's"));
}

TEST_F(PeftRefusals, CoverFlagsThatWouldChangeWhatTheAdapterComputes) {
  EXPECT_THAT(refusal("--lora-rank 3"), HasSubstr("--lora-rank does not go with"));
  EXPECT_THAT(refusal("--lora-alpha 3"), HasSubstr("--lora-alpha does not go with"));
  EXPECT_THAT(refusal("--lora-target q_proj=2:9"), HasSubstr("would scale"));
  run(steps("same", "--model base --init-from start --lora-rank 2"));
  run(steps("more", "--model base --init-from start --lora-target k_proj --lora-modules-to-save lm_head"));
  EXPECT_EQ(column("more", "loss"), column("same", "loss"));
  EXPECT_THAT(files("more/adapter").at(kConfig), AllOf(HasSubstr("k_proj"), HasSubstr("lm_head")));
}

}  // namespace
}  // namespace spillway::test
