#include "models/hf/config.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "models/families/families.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using nlohmann::json;

// Configs, each with what transformers makes of it.
std::vector<json> readings() {
  std::vector<json> all;
  std::istringstream lines(read_file(fixture("models/configs.jsonl")));
  for (std::string line; std::getline(lines, line);) all.push_back(json::parse(line));
  return all;
}

void expect_reading(const Decoder& config, json expected) {
  const std::vector<TensorInfo> tensors = config.graph({}, {}).tensors();
  const auto has = [&](const std::string& name) {
    return std::ranges::count(tensors, "model.layers.0." + name, &TensorInfo::name) == 1;
  };
  std::vector<int> windows(config.layers);
  for (int layer = 0; layer < config.layers; ++layer) windows[layer] = config.attention(layer).window;
  // PyTorch's vectorised power is not always correctly rounded, so the last bit or two may differ.
  EXPECT_THAT(config.rotary.frequencies,
              testing::Pointwise(testing::FloatEq(), expected["rope_frequencies"].get<std::vector<float>>()));
  expected.erase("rope_frequencies");
  for (const char* key : {"norm_epsilon", "init_deviation", "rope_scale"}) expected[key] = expected[key].get<float>();
  const json ours = {
      {"vocabulary", config.vocabulary},          {"hidden", config.hidden},
      {"intermediate", config.intermediate},      {"heads", config.heads.heads},
      {"kv_heads", config.heads.kv_heads},        {"head_size", config.heads.head_size},
      {"max_positions", config.max_positions},    {"norm_epsilon", config.norm_epsilon},
      {"init_deviation", config.init_deviation},  {"tied_embeddings", config.names.tied},
      {"qkv_bias", has("self_attn.q_proj.bias")}, {"output_bias", has("self_attn.o_proj.bias")},
      {"mlp_bias", has("mlp.up_proj.bias")},      {"qk_norm", has("self_attn.k_norm.weight")},
      {"padding_id", config.padding_id},          {"windows", windows},
      {"rope_scale", config.rotary.scale},
  };
  EXPECT_EQ(ours.dump(1), expected.dump(1));
}

class HfConfig : public testing::Test {
 protected:
  Decoder read(const std::string& text) const {
    write_file(folder_ / "config.json", text);
    read_model_config(folder_.path());
    const Json config = read_config_file(folder_.path());
    const std::map<std::string, Decoder (*)(const Json&)> readers = {{"llama", families::llama},
                                                                     {"mistral", families::mistral},
                                                                     {"qwen2", families::qwen2},
                                                                     {"qwen3", families::qwen3}};
    return readers.at(config["model_type"].text())(config);
  }
  std::function<void()> reading(std::string_view settings, std::string_view family = "llama") const {
    return [this, text = fmt::format(R"({{"model_type": "{}", {}}})", family, settings)] { read(text); };
  }

  ScratchFolder folder_;
};

TEST_F(HfConfig, ReadsAsTransformersDoes) {
  ASSERT_GT(readings().size(), 20);
  for (const json& reading : readings()) {
    SCOPED_TRACE(reading["config"].dump());
    expect_reading(read(reading["config"].dump()), reading["expected"]);
  }
}

TEST_F(HfConfig, TheExportMeansTheSameInTheSpellingThatBothVersionsRead) {
  for (const json& reading : readings()) {
    SCOPED_TRACE(reading["config"].dump());
    const Decoder source = read(reading["config"].dump());
    const json exported = json::parse(exported_config(read_config_file(folder_.path()), DType::kBf16));
    EXPECT_FALSE(exported.contains("rope_parameters"));
    EXPECT_FALSE(exported["rope_scaling"].contains("rope_theta"));
    EXPECT_EQ(exported["dtype"], "bfloat16");
    EXPECT_EQ(exported["torch_dtype"], "bfloat16");
    const Decoder again = read(exported.dump());
    expect_reading(again, reading["expected"]);
    EXPECT_EQ(again.rotary.frequencies, source.rotary.frequencies);
  }
}

TEST_F(HfConfig, ToleratesAByteOrderMarkAndSettingsThatChangeNothing) {
  const Decoder config = read(
      "\xef\xbb\xbf"
      R"({"model_type": "llama", "hidden_size": 64, "hidden_act": "swish", "attention_dropout": 0.0, "use_cache": false,
          "partial_rotary_factor": 1.0, "quantization_config": null, "pretraining_tp": 2, "rope_scaling": {}})");
  EXPECT_EQ(config.heads.head_size, 2);
}

TEST_F(HfConfig, RefusesOtherArithmeticByName) {
  EXPECT_THAT(reading(R"("n_embd": 8)", "gemma"), IsRefused("config.json: model_type is \"gemma\"", "qwen3"));
  EXPECT_THAT(reading(R"("hidden_act": "gelu")"), IsRefused("hidden_act is \"gelu\""));
  EXPECT_THAT(reading(R"("attention_dropout": 1)"), IsRefused("attention_dropout is 1", "below 1"));
  EXPECT_THAT(reading(R"("quantization_config": {"bits": 4})"), IsRefused("quantization_config"));
  EXPECT_THAT(reading(R"("is_causal": false)"), IsRefused("is_causal is false"));
  EXPECT_THAT(reading(R"("per_layer_config": {"1": {"head_dim": 8}})"), IsRefused("per_layer_config"));
  EXPECT_THAT(reading(R"("partial_rotary_factor": 0.5)"), IsRefused("partial_rotary_factor is 0.5"));
  EXPECT_THAT(reading(R"("rope_parameters": {"partial_rotary_factor": 0.5})"),
              IsRefused("rope_parameters.partial_rotary_factor"));
  EXPECT_THAT(reading(R"("rope_scaling": {"type": "dynamic", "factor": 2})"),
              IsRefused("rope_scaling.type is \"dynamic\""));
  EXPECT_THAT(reading(R"("rope_parameters": {"rope_type": "longrope"})"), IsRefused("rope_type is \"longrope\""));
  EXPECT_THAT(reading(R"("rope_parameters": {"full_attention": {}})", "qwen3"), IsRefused("share one RoPE"));
  EXPECT_THAT(reading(R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "qwen3"),
              IsRefused("layer_types[0] is \"linear_attention\""));
}

TEST_F(HfConfig, RefusesAnArchitectureThatOnlyTheFoldersCodeHas) {
  const std::string looped = R"("auto_map": {"AutoModelForCausalLM": "looped.LoopedForCausalLM"})";
  EXPECT_THAT(reading(looped), IsRefused("auto_map", "LoopedForCausalLM"));
  EXPECT_THAT(reading(looped + R"(, "architectures": ["LoopedForCausalLM"])"), IsRefused("auto_map"));
  EXPECT_THAT(reading(looped, "looped"), IsRefused("model_type", "auto_map"));
  EXPECT_NO_THROW(reading(looped + R"(, "architectures": ["LlamaForCausalLM"])")());
  EXPECT_NO_THROW(reading(
      R"("auto_map": {"AutoConfig": "a.B", "AutoModel": "a.LlamaModel", "AutoModelForCausalLM": "a.LlamaForCausalLM"})")());
}

TEST_F(HfConfig, TheVocabularyTakesInAddedTokensButNotAnotherModelsTokenizer) {
  write_file(folder_ / "config.json", R"({"model_type": "llama", "vocab_size": 10})");
  const auto vocabulary = [&](const char* file, const char* text) {
    write_file(folder_ / file, text);
    return read_model_config(folder_.path()).vocabulary;
  };
  EXPECT_EQ(vocabulary("tokenizer.json", "not JSON"), 10);
  EXPECT_EQ(vocabulary("tokenizer.json", R"({"added_tokens": [{"id": 0}, {"id": 5000}]})"), 10);
  EXPECT_EQ(
      vocabulary("tokenizer.json", R"({"model": {"vocab": {"id": 12}}, "added_tokens": [{"id": 11}, {"id": 10}]})"),
      12);
  EXPECT_EQ(vocabulary("added_tokens.json", R"({"<a>": 12})"), 13);
  EXPECT_EQ(vocabulary("tokenizer_config.json", R"({"added_tokens_decoder": {"13": {"content": "<b>"}}})"), 14);
}

TEST_F(HfConfig, RefusesValuesThatMakeNoModel) {
  EXPECT_THAT([&] { read("{}"); }, IsRefused("model_type is missing"));
  EXPECT_THAT([&] { read("[]"); }, IsRefused("must be an object"));
  EXPECT_THAT(reading(R"("hidden_size": "64")"), IsRefused("hidden_size is \"64\""));
  EXPECT_THAT(reading(R"("num_attention_heads": 0)"), IsRefused("num_attention_heads is 0"));
  EXPECT_THAT(reading(R"("num_key_value_heads": 5)"), IsRefused("num_key_value_heads is 5", "32"));
  EXPECT_THAT(reading(R"("head_dim": 7)"), IsRefused("head_dim is 7", "even"));
  EXPECT_THAT(reading(R"("pad_token_id": 32000)"), IsRefused("pad_token_id is 32000", "31999"));
  EXPECT_THAT(reading(R"("rms_norm_eps": -1e-5)"), IsRefused("rms_norm_eps"));
  EXPECT_THAT(reading(R"("rope_theta": 0)"), IsRefused("rope_theta is 0"));
  EXPECT_THAT(reading(R"("rope_scaling": {"rope_type": "llama3", "factor": 8})"),
              IsRefused("rope_scaling.low_freq_factor is missing"));
  EXPECT_THAT(reading(R"("layer_types": ["full_attention"])", "qwen2"), IsRefused("each of the 32 layers"));
  EXPECT_THAT(reading(R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])", "qwen2"),
              IsRefused("use_sliding_window"));
}

TEST_F(HfConfig, RefusesFoldersThatHoldNoModel) {
  EXPECT_THAT([&] { read_model_config(folder_ / "absent"); }, IsRefused("absent is not a folder"));
  EXPECT_THAT([&] { read_model_config(folder_.path()); }, IsRefused("has no config.json"));
  write_file(folder_ / "adapter_config.json", "{}");
  EXPECT_THAT([&] { read_model_config(folder_.path()); }, IsRefused("adapter"));
}

TEST_F(HfConfig, GivesTheConfiguredTypeInEitherSpelling) {
  const auto type_of = [&](std::string_view text) {
    write_file(folder_ / "config.json", text);
    return configured_dtype(read_config_file(folder_.path()));
  };
  EXPECT_EQ(type_of("{}"), DType::kFp32);
  EXPECT_EQ(type_of(R"({"dtype": null, "torch_dtype": "float16"})"), DType::kFp16);
  EXPECT_EQ(type_of(R"({"dtype": "bfloat16", "torch_dtype": "float16"})"), DType::kBf16);
  EXPECT_THAT([&] { type_of(R"({"dtype": "int8"})"); }, IsRefused("dtype is \"int8\""));
}

}  // namespace
}  // namespace spillway::test
