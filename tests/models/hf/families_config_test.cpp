// Configs and folders of the families with experts, GPT-2 and BERT.

#include "models/families/families.h"
#include "models/hf/config.h"
#include "models/hf/export.h"
#include "models/hf/weights.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string content_of(const ShardTensor& tensor) {
  std::string bytes(tensor.stored->bytes, '\0');
  tensor.file->read_bytes(*tensor.stored, 0, std::as_writable_bytes(std::span(bytes)));
  return tensor.stored->name + tensor.stored->type + format_shape(tensor.stored->shape) + bytes;
}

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
    return read_model_config(folder).graph({}, {}).tensors();
  }

  Json config_of(std::string_view family, std::string_view settings = R"("use_cache": true)") {
    return read_config_file(configured(family, settings));
  }

  WeightFiles open(const std::filesystem::path& folder, const std::vector<TensorInfo>& tensors,
                   const std::filesystem::path& named_as = {}) {
    notes_.clear();
    return {Shards(folder, read_config_file(folder)), tensors,
            read_model_config(named_as.empty() ? folder : named_as).names, [this](const std::string& note) {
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

  const Decoder mixtral = families::mixtral(config_of("mixtral"));
  EXPECT_EQ(mixtral.windows[0], 0);
  EXPECT_FLOAT_EQ(mixtral.rotary.frequencies[32], 1e-3F);
  EXPECT_TRUE(mixtral.experts.normalise);
  EXPECT_FALSE(families::qwen3_moe(config_of("qwen3_moe")).experts.normalise);
  EXPECT_FALSE(mixtral.balance_loss->added);
  const auto bert = [&](std::string_view settings) {
    return families::bert(config_of("bert", settings)).graph({}, {});
  };
  const Graph plain = bert(R"("use_cache": true)");
  EXPECT_EQ(plain.parameters().front().initializer.zero_row, 0);
  EXPECT_GT(plain.nodes().size(), bert(R"("hidden_dropout_prob": 0)").nodes().size());
}

TEST_F(FamilyFolders, BertDropsATenthOfItsAttentionByDefault) {
  const auto loss = [&](const std::string& more) {
    const ModelConfig config = families::bert(
        config_of("bert", R"("vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, )"
                          R"("num_attention_heads": 2, "initializer_range": 0.5)" +
                              more));
    Recipe recipe;
    recipe.model = [&](const GraphOptions& options) { return config.graph(options, {}); };
    return Training(recipe)->step(Rows::random({20}, 1).unpacked()).loss;
  };
  EXPECT_EQ(loss(""), loss(R"(, "attention_probs_dropout_prob": 0.1)"));
  EXPECT_NE(loss(""), loss(R"(, "attention_probs_dropout_prob": 0.11)"));
}

TEST_F(FamilyFolders, QwenMixesDenseLayersIn) {
  const Decoder config = families::qwen3_moe(config_of(
      "qwen3_moe",
      R"("num_hidden_layers": 7, "decoder_sparse_step": 2, "mlp_only_layers": [3], "use_sliding_window": true)"));
  EXPECT_THAT(config.experts.layers, ElementsAre(1, 5));
  EXPECT_EQ(config.windows, std::vector(7, 4096));
}

TEST_F(FamilyFolders, TheExportNamesTheExpertsAsBothVersionsDo) {
  const Json config =
      Json::parse(exported_config(config_of("qwen3_moe", R"("num_local_experts": 16)"), DType::kBf16), "");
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

TEST_F(FamilyFolders, UnusedTensorsAreListedAndPassThrough) {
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
    export_model(ModelFiles(source), folder_ / family, {.model = tensors, .unused = stored.unused()}, stored);
    const WeightFiles exported = open(folder_ / family, tensors_of(folder_ / family));
    ASSERT_EQ(exported.unused().size(), stored.unused().size());
    for (size_t index = 0; index < stored.unused().size(); ++index) {
      EXPECT_EQ(content_of(exported.unused()[index]), content_of(stored.unused()[index]));
    }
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
  EXPECT_NO_THROW(open(fixture("models/qwen3_moe"), {{"model.layers.0.block_sparse_moe.experts.5.w3.weight", {12, 32}}},
                       fixture("models/mixtral")));
  EXPECT_THAT(asking("0.mlp.experts.6", {12, 32}), IsRefused("gate_up_proj has shape"));
  EXPECT_THAT(asking("0.mlp.experts.0", {6, 64}), IsRefused("gate_up_proj has shape"));
  EXPECT_THAT(asking("1.mlp.experts.0", {12, 32}), IsRefused("lacks model.layers.1.mlp.experts.0.up_proj.weight"));
}

}  // namespace
}  // namespace spillway::test
