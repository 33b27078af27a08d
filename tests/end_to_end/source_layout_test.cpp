// Folders whose tensors are not named, cut or turned as the graph's are, from loading to both kinds of export.

#include <gmock/gmock.h>

#include <map>

#include "chunks/state/random_weights.h"
#include "models/hf/chat_files.h"
#include "models/hf/config.h"
#include "models/hf/weights.h"
#include "runtime/io/safetensors_writer.h"
#include "tests/end_to_end/program_run.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr const char* kSizes = R"("vocab_size": 96, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"])";

class SourceLayouts : public ::testing::Test {
 protected:
  SourceLayouts() { fs::copy(fixture("models/rows.jsonl"), folder_.path()); }

  // Random values under names that begin with `body`, and with experts as `fused` lists them for each layer.
  void write_model(const std::string& config, const std::string& body, const std::vector<TensorInfo>& fused,
                   std::vector<TensorInfo> stored = {}) const {
    write_file(model_ / kConfigFile, config);
    const ModelConfig model = read_model_config(read_config_file(model_));
    for (TensorInfo tensor : model.graph({}, {}).tensors()) {
      if (model.names.fused_expert_of(tensor)) continue;
      if (tensor.name.starts_with(model.names.body)) tensor.name.replace(0, model.names.body.size(), body);
      stored.push_back(tensor);
    }
    for (const int layer : {0, 1}) {
      for (const auto& [name, shape] : fused)
        stored.push_back({fmt::format("{}layers.{}.{}", body, layer, name), shape});
    }
    std::vector<StoredTensor> header;
    header.reserve(stored.size());
    for (const auto& [name, shape] : stored) header.push_back({name, "F32", shape});
    const RandomWeights random(std::vector{Parameter{.parts = stored, .initializer = {0.1F, 0.2F}}}, 1);
    SafetensorsWriter writer(model_ / kSingleWeightsFile, header);
    for (const auto& [name, shape] : stored) {
      std::vector<float> values(element_count(shape));
      random.read(name, 0, values);
      writer.write(name, 0, values);
    }
    writer.finish();
  }

  void write_gemma_that_sees() const {
    std::vector<TensorInfo> tower = {{"mtp.fc.weight", {4, 4}}};
    for (int block = 0; block < 20; ++block) tower.push_back({fmt::format("vision_tower.{}.weight", block), {3, 5}});
    write_model(fmt::format(R"({{"model_type": "gemma4", "vision_config": {{"dtype": "float32"}}, "text_config": {{
                    "model_type": "gemma4_text", {}, "global_head_dim": 8, "eos_token_id": 3, "dtype": "float32",
                    "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 96, "enable_moe_block": true,
                    "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 24}}}})",
                            kSizes),
                "language_model.model.", {{"experts.gate_up_proj", {3, 48, 16}}, {"experts.down_proj", {3, 16, 24}}},
                tower);
    write_file(model_ / "preprocessor_config.json", R"({"size": 4})");
  }

  void write_gpt_oss() const {
    write_model(
        fmt::format(R"({{"model_type": "gpt_oss", {}, "num_local_experts": 3, "num_experts_per_tok": 2}})", kSizes),
        "model.", {{"mlp.experts.gate_up_proj", {3, 16, 48}}, {"mlp.experts.down_proj", {3, 24, 16}}});
  }

  std::string succeed(const std::string& command) const {
    const ProgramRun run = run_in(folder_, words(command));
    if (run.status != 0) fail("status {}: {}", run.status, run.err);
    return run.out + run.err;
  }

  // Without a visible change to any weight.
  std::string train(const std::string& flags = "") const {
    return succeed(
        "train --device cpu --model model --data rows.jsonl --out run --seq-len 208 --steps 1 "
        "--optimizer sgd --lr 1e-30 " +
        flags);
  }

  std::map<std::string, Shape> shapes_in(const std::string& model) const {
    const SafetensorsReader file(folder_ / model / kSingleWeightsFile);
    std::map<std::string, Shape> shapes;
    for (const StoredTensor& tensor : file.tensors()) shapes[tensor.name] = tensor.shape;
    return shapes;
  }

  void expect_exports_like_the_source() const {
    succeed("export run --out later");
    ASSERT_EQ(shapes_in("run/final"), shapes_in("model"));
    const SafetensorsReader source(model_ / kSingleWeightsFile);
    const SafetensorsReader exported(folder_ / "run/final" / kSingleWeightsFile);
    for (const StoredTensor& tensor : source.tensors()) {
      EXPECT_THAT(exported.read_all(tensor.name), Pointwise(FloatNear(1e-20), source.read_all(tensor.name)));
    }
    EXPECT_TRUE(read_file(folder_ / "later" / kSingleWeightsFile) == read_file(exported.path()));
  }

  ScratchFolder folder_;
  fs::path model_ = folder_ / "model";
};

TEST_F(SourceLayouts, AModelThatSeesComesBackWhole) {
  write_gemma_that_sees();
  EXPECT_THAT(train(), HasSubstr("does not use: mtp.fc.weight, vision_tower.* (20 tensors)\n"));
  expect_exports_like_the_source();
  for (const std::string out : {"run/final", "later"}) {
    EXPECT_EQ(read_file(folder_ / out / "preprocessor_config.json"), R"({"size": 4})");
  }
  succeed("export run --out narrow --export-dtype bf16");
  const Json config = read_config_file(folder_ / "narrow");
  EXPECT_EQ(config["model_type"].text(), "gemma4");
  for (const Json& part : {config, config["text_config"], config["vision_config"]})
    EXPECT_EQ(part["dtype"].text(), "bfloat16");
}

TEST_F(SourceLayouts, TransposedExpertsAreTurnedOnTheWayInAndOut) {
  write_gpt_oss();
  const std::vector<float> fused =
      SafetensorsReader(model_ / kSingleWeightsFile).read_all("model.layers.1.mlp.experts.down_proj");
  std::vector<float> row(24);
  WeightFiles(model_, read_config_file(model_), {}).read("model.layers.1.mlp.experts.2.down_proj.weight", 120, row);
  for (int input = 0; input < 24; ++input) EXPECT_EQ(row[input], fused[(2 * 24 + input) * 16 + 5]);
  train();
  expect_exports_like_the_source();
  train("--from-scratch --overwrite");
  EXPECT_EQ(shapes_in("run/final"), shapes_in("model"));
}

TEST_F(SourceLayouts, FromScratchThereIsOnlyTheLanguageModel) {
  write_gemma_that_sees();
  train("--from-scratch");
  const Json config = read_config_file(folder_ / "run/final");
  EXPECT_EQ(config["model_type"].text(), "gemma4_text");
  EXPECT_EQ(config["architectures"].items(1)[0].text(), "Gemma4ForCausalLM");
  EXPECT_THAT(shapes_in("run/final").at("model.layers.0.experts.gate_up_proj"), ElementsAre(3, 48, 16));
  EXPECT_FALSE(fs::exists(folder_ / "run/final/preprocessor_config.json"));
}

TEST_F(SourceLayouts, EveryTableGrowsForAnAddedTokenButNotForAnImage) {
  write_gemma_that_sees();
  write_file(model_ / "tokenizer_config.json", R"({"image_token": "<image>"})");
  write_file(model_ / "tokenizer.json", R"({"added_tokens": [{"id": 96, "content": "<image>"}]})");
  EXPECT_EQ(read_model_config(model_).vocabulary, 96);
  write_file(model_ / "added_tokens.json", R"({"<new>": 97})");
  train();
  const Json text = read_config_file(folder_ / "run/final")["text_config"];
  EXPECT_EQ(text["vocab_size"].number(), 98);
  EXPECT_EQ(text["vocab_size_per_layer_input"].number(), 98);
  for (const std::string table : {"embed_tokens", "embed_tokens_per_layer"}) {
    EXPECT_THAT(shapes_in("run/final").at("language_model.model." + table + ".weight"), ElementsAre(98, 16));
  }
}

TEST_F(SourceLayouts, StopTokensStartFromTheLanguageModels) {
  write_gemma_that_sees();
  ModelFiles files(model_);
  add_stop_tokens(files, std::vector{7});
  EXPECT_THAT(stop_tokens(files.json(kGenerationFile)), ElementsAre(3, 7));
}

}  // namespace
}  // namespace spillway::test
