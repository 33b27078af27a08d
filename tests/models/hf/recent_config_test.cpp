// Configs of the newer families, and of the models that hold one beside a tower.

#include <algorithm>

#include "models/hf/config.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

Json config_of(std::string_view type, std::string_view keys) {
  return Json::parse(fmt::format(R"({{"model_type": "{}", {}}})", type, keys), "config.json");
}

std::vector<TensorInfo> tensors_of(std::string_view type, std::string_view keys = R"("use_cache": true)") {
  return read_model_config(config_of(type, keys)).graph({}, {}).tensors();
}

Shape shape_in(const std::vector<TensorInfo>& tensors, const std::string& name) {
  const auto found = std::ranges::find(tensors, name, &TensorInfo::name);
  return found == tensors.end() ? Shape{} : found->shape;
}

TEST(RecentConfigs, KeysThatAreLeftOutGiveTheSizeThatTransformersBuilds) {
  const Json sizes = Json::read(fixture("models/recent/default_sizes.json"));
  ASSERT_EQ(sizes.keys().size(), 11);
  for (const std::string& type : sizes.keys()) {
    int64_t elements = 0;
    for (const TensorInfo& tensor : tensors_of(type)) elements += element_count(tensor.shape);
    EXPECT_EQ(elements, sizes[type].integer(1, INT64_MAX)) << type;
  }
}

TEST(RecentConfigs, WhatWouldChangeTheArithmeticIsRefusedByName) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"qwen3_5_text", R"("attn_output_gate": false)", "attn_output_gate"},
      {"qwen3_5_text", R"("output_gate_type": "sigmoid")", "output_gate_type"},
      {"qwen3_5_text", R"("linear_num_key_heads": 5)", "linear_num_key_heads"},
      {"qwen3_5_text", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])", "layer_types"},
      {"qwen3_5_text", R"("partial_rotary_factor": 1.5)", "partial_rotary_factor"},
      {"qwen3_5_moe_text", R"("mlp_only_layers": [0])", "mlp_only_layers"},
      {"gemma3_text", R"("attn_logit_softcapping": 50.0)", "attn_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("hidden_activation": "relu")", "hidden_activation"},
      {"gemma3_text", R"("sliding_window": null)", "sliding_window"},
      {"gemma3_text", R"("rope_parameters": {"rope_type": "linear", "factor": 2})", "rope_parameters"},
      {"gemma3_text", R"("per_layer_config": {"1": {"head_dim": 8}})", "per_layer_config"},
      {"gemma3", R"("text_config": {"final_logit_softcapping": 30.0})", "final_logit_softcapping"},
      {"gemma3", R"("text_config": null)", "text_config"},
      {"gemma4_text", R"("use_bidirectional_attention": "all")", "use_bidirectional_attention"},
      {"gemma4_text", R"("per_layer_config": {"1": {"intermediate_size": 8}})", "intermediate_size"},
      {"gemma4_text", R"("num_kv_shared_layers": 28)", "num_kv_shared_layers"},
      {"gemma4_text", R"("vocab_size_per_layer_input": 100)", "vocab_size_per_layer_input"},
      {"gemma4_text", R"("enable_moe_block": true)", "num_experts"},
      {"gpt_oss", R"("swiglu_limit": 10.0)", "swiglu_limit"},
      {"ministral3", R"("rope_parameters": {"rope_type": "default"})", "llama_4_scaling_beta"},
      {"mistral3", R"("text_config": {"model_type": "mistral4"})", "text_config.model_type"},
      {"phi3", R"("resid_pdrop": 0.1)", "resid_pdrop"},
      {"phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", "longrope"},
      {"phi3", R"("rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]})", "48 pairs"},
      {"olmo3", R"("rope_theta": 10000)", "rope_theta"},
      {"smollm3", R"("no_rope_layers": [1, 0])", "no_rope_layers"},
      {"granitemoehybrid", R"("num_local_experts": 64)", "num_local_experts"},
      {"granitemoehybrid", R"("num_local_experts": 0, "num_hidden_layers": 1, "layer_types": ["mamba"])", "Mamba"},
      {"mistral3", R"("text_config": {"layer_types": ["full_attention"], "num_hidden_layers": 1})", "layer_types"},
      {"granite", R"("logits_scaling": 0)", "logits_scaling"},
      {"granite", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"}};
  for (const auto& [type, keys, named] : cases)
    EXPECT_THAT([config = config_of(type, keys)] { read_model_config(config); }, IsRefused(named)) << keys;
}

TEST(RecentConfigs, GemmasGlobalHeadsAreReadInBothSpellings) {
  const std::string both = R"("num_hidden_layers": 2, "attention_k_eq_v": true, "hidden_size": 64, )";
  for (const char* keys : {R"("global_head_dim": 32, "num_global_key_value_heads": 2)",
                           R"("per_layer_config": {"01": {"head_dim": 32, "num_key_value_heads": 2}})"}) {
    const std::vector<TensorInfo> tensors = tensors_of("gemma4_text", both + keys);
    EXPECT_EQ(shape_in(tensors, "model.layers.0.self_attn.v_proj.weight"), (Shape{4 * 256, 64}));
    EXPECT_EQ(shape_in(tensors, "model.layers.1.self_attn.k_proj.weight"), (Shape{2 * 32, 64}));
    EXPECT_EQ(shape_in(tensors, "model.layers.1.self_attn.v_proj.weight"), Shape{});
  }
}

TEST(RecentConfigs, AWrapperTiesByItsOwnKeyAndElseAsItsLanguageModel) {
  const auto head_of = [](const char* type, const char* keys) {
    return shape_in(tensors_of(type, keys), "lm_head.weight");
  };
  EXPECT_EQ(head_of("gemma3", R"("text_config": {})"), Shape{});
  EXPECT_EQ(head_of("mistral3", R"("text_config": {})"), (Shape{32000, 4096}));
  EXPECT_EQ(head_of("qwen3_5", R"("text_config": {}, "tie_word_embeddings": true)"), Shape{});
  EXPECT_EQ(head_of("qwen3_5", R"("text_config": {"tie_word_embeddings": true})"), Shape{});
  EXPECT_EQ(
      shape_in(tensors_of("gemma4", R"("text_config": {})"), "model.language_model.embed_tokens_per_layer.weight"),
      (Shape{262144, 30 * 256}));
}

}  // namespace
}  // namespace spillway::test
