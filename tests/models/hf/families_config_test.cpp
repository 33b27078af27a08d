// Configs and folders of the families with experts, GPT-2 and BERT.

#include "models/hf/classic_config.h"
#include "models/hf/config.h"
#include "models/hf/export.h"
#include "models/hf/export_config.h"
#include "models/hf/weights.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class FamilyFolders : public testing::Test {
 protected:
  const std::filesystem::path& configured(std::string_view family, std::string_view settings = R"("use_cache": true)") {
    write_file(folder_ / kConfigFile, fmt::format(R"({{"model_type": "{}", {}}})", family, settings));
    return folder_.path();
  }

  auto reading(std::string_view family, std::string_view settings) {
    return [=, this] { read_model_config(configured(family, settings)); };
  }

  int64_t parameters(std::string_view family, std::string_view settings = R"("use_cache": true)") {
    int64_t sum = 0;
    for (const TensorInfo& tensor : tensors_of(configured(family, settings))) sum += element_count(tensor.shape);
    return sum;
  }

  static std::vector<TensorInfo> tensors_of(const std::filesystem::path& folder) {
    return read_model_config(folder).graph({}).tensors();
  }

  WeightFiles open(const std::filesystem::path& folder, const std::vector<TensorInfo>& tensors) {
    notes_.clear();
    return {folder, tensors, read_model_config(folder).tied_embeddings, [this](const std::string& note) {
              if (!note.ends_with("ignoring expected.safetensors")) notes_.push_back(note);
            }};
  }

  ScratchFolder folder_;
  std::vector<std::string> notes_;
};

// The counts are those of the models that transformers builds from the same configs.
TEST_F(FamilyFolders, DefaultsAreThoseOfTransformers) {
  EXPECT_EQ(parameters("mixtral"), 46'702'792'704);
  EXPECT_EQ(parameters("qwen3_moe"), 15'350'731'776);
  EXPECT_EQ(parameters("gpt2"), 124'439'808);
  EXPECT_EQ(parameters("bert"), 109'514'298);
  EXPECT_EQ(parameters("bert", R"("tie_word_embeddings": false)"), 132'985'716);

  const DecoderConfig mixtral = read_decoder_config(configured("mixtral"));
  EXPECT_EQ(mixtral.windows[0], 0);
  EXPECT_FLOAT_EQ(mixtral.rope_frequencies[32], 1e-3F);
  EXPECT_TRUE(mixtral.experts.normalise);
  EXPECT_FALSE(read_decoder_config(configured("qwen3_moe")).experts.normalise);
  const ClassicConfig bert = read_classic_config(read_config_file(configured("bert")));
  EXPECT_EQ(bert.padding_id, 0);
  EXPECT_EQ(bert.attention_dropout, 0.1F);
}

TEST_F(FamilyFolders, QwenMixesDenseLayersIn) {
  const DecoderConfig config = read_decoder_config(configured(
      "qwen3_moe",
      R"("num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3], "use_sliding_window": true)"));
  EXPECT_THAT(config.experts.layers, ElementsAre(1, 5));
  EXPECT_EQ(config.windows, std::vector(7, 4096));
}

TEST_F(FamilyFolders, TheExportNamesTheExpertsAsBothVersionsDo) {
  const Json config =
      Json::parse(exported_config(configured("qwen3_moe", R"("num_local_experts": 16)"), DType::kBf16), "");
  EXPECT_EQ(config["num_experts"].integer(0, 99), 16);
  EXPECT_FALSE(config["num_local_experts"].exists());
}

TEST_F(FamilyFolders, OtherArithmeticIsRefusedByName) {
  EXPECT_THAT(reading("mixtral", R"("router_jitter_noise": 0.01)"), IsRefused("router_jitter_noise"));
  EXPECT_THAT(reading("mixtral", R"("num_experts_per_tok": 9)"), IsRefused("num_experts_per_tok", "9 of 8"));
  EXPECT_THAT(reading("qwen3_moe", R"("num_experts": 1025)"), IsRefused("num_experts is 1025"));
  EXPECT_THAT(reading("gpt2", R"("scale_attn_weights": false)"), IsRefused("scale_attn_weights"));
  EXPECT_THAT(reading("gpt2", R"("scale_attn_by_inverse_layer_idx": true)"), IsRefused("inverse_layer_idx"));
  EXPECT_THAT(reading("gpt2", R"("activation_function": "relu")"), IsRefused("activation_function", "gelu"));
  EXPECT_THAT(reading("gpt2", R"("n_head": 7)"), IsRefused("n_head is 7", "768"));
  EXPECT_THAT(reading("gpt2", R"("attn_pdrop": 1)"), IsRefused("attn_pdrop", "below 1"));
  EXPECT_THAT(reading("bert", R"("is_decoder": true)"), IsRefused("is_decoder"));
  EXPECT_THAT(reading("bert", R"("add_cross_attention": true)"), IsRefused("add_cross_attention"));
  EXPECT_THAT(reading("bert", R"("position_embedding_type": "relative_key")"), IsRefused("position_embedding_type"));
}

TEST_F(FamilyFolders, UnusedTensorsAreListedAndTheExportHasJustTheModel) {
  const std::vector<std::pair<std::string, std::vector<testing::Matcher<std::string>>>> cases = {
      {"mixtral", {}},
      {"qwen3_moe", {}},
      {"gpt2", {testing::EndsWith("does not use: h.0.attn.bias")}},
      {"bert",
       {AllOf(HasSubstr("position_ids"), HasSubstr("cls.seq_relationship.bias"), testing::Not(HasSubstr("decoder")))}}};
  for (const auto& [family, notes] : cases) {
    const std::filesystem::path source = fixture("models/" + family);
    const std::vector<TensorInfo> tensors = tensors_of(source);
    const WeightFiles stored = open(source, tensors);
    EXPECT_THAT(notes_, testing::ElementsAreArray(notes));
    export_model(source, folder_ / family, tensors, stored, DType::kFp32);
    const WeightFiles exported = open(folder_ / family, tensors_of(folder_ / family));
    EXPECT_THAT(notes_, IsEmpty());
    for (const TensorInfo& tensor : tensors) {
      std::vector<float> before(element_count(tensor.shape)), after(before.size());
      stored.read(tensor.name, 0, before);
      exported.read(tensor.name, 0, after);
      EXPECT_EQ(after, before) << tensor.name;
    }
  }
}

TEST_F(FamilyFolders, FusedExpertsMustHaveTheConfigsShape) {
  const auto asking = [&](const std::string& expert, const Shape& shape) {
    return [=, this] { open(fixture("models/qwen3_moe"), {{"model.layers." + expert + ".up_proj.weight", shape}}); };
  };
  EXPECT_NO_THROW(asking("0.mlp.experts.5", {12, 32})());
  EXPECT_NO_THROW(asking("0.block_sparse_moe.experts.5", {12, 32})());
  EXPECT_THAT(asking("0.mlp.experts.6", {12, 32}), IsRefused("gate_up_proj has shape"));
  EXPECT_THAT(asking("0.mlp.experts.0", {6, 64}), IsRefused("gate_up_proj has shape"));
  EXPECT_THAT(asking("1.mlp.experts.0", {12, 32}), IsRefused("lacks model.layers.1.mlp.experts.0.up_proj.weight"));
}

}  // namespace
}  // namespace spillway::test
