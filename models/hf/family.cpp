#include "models/hf/family.h"

#include <fmt/format.h>

#include <vector>

namespace spillway {
namespace {

constexpr DecoderFamily kFamilies[] = {
    {.model_type = "llama",
     .architecture = "LlamaForCausalLM",
     .vocabulary = 32000,
     .intermediate = 11008,
     .max_positions = 2048,
     .qkv_bias = Bias::kConfigured,
     .output_bias = Bias::kConfigured,
     .mlp_bias = Bias::kConfigured},
    {.model_type = "mistral",
     .architecture = "MistralForCausalLM",
     .kv_heads = 8,
     .vocabulary = 32000,
     .intermediate = 14336,
     .max_positions = 131072,
     .windows = Windows::kEveryLayer},
    {.model_type = "qwen2",
     .architecture = "Qwen2ForCausalLM",
     .kv_heads = 32,
     .vocabulary = 151936,
     .intermediate = 22016,
     .max_positions = 32768,
     .qkv_bias = Bias::kAlways,
     .windows = Windows::kUpperLayers},
    {.model_type = "qwen3",
     .architecture = "Qwen3ForCausalLM",
     .kv_heads = 32,
     .head_size = 128,
     .vocabulary = 151936,
     .intermediate = 22016,
     .max_positions = 32768,
     .qkv_bias = Bias::kConfigured,
     .output_bias = Bias::kConfigured,
     .qk_norm = true,
     .windows = Windows::kUpperLayers},
    {.model_type = "mixtral",
     .architecture = "MixtralForCausalLM",
     .kv_heads = 8,
     .vocabulary = 32000,
     .intermediate = 14336,
     .max_positions = 131072,
     .norm_epsilon = 1e-5F,
     .rope_theta = 1e6,
     .windows = Windows::kIfSized,
     .experts = Experts::kMixtral},
    {.model_type = "qwen3_moe",
     .architecture = "Qwen3MoeForCausalLM",
     .kv_heads = 4,
     .vocabulary = 151936,
     .intermediate = 6144,
     .max_positions = 32768,
     .hidden = 2048,
     .layers = 24,
     .qkv_bias = Bias::kConfigured,
     .output_bias = Bias::kConfigured,
     .qk_norm = true,
     .windows = Windows::kIfUsed,
     .experts = Experts::kQwen},
};

}  // namespace

const DecoderFamily& decoder_family_of(const Json& config) {
  const Json model_type = config["model_type"];
  std::vector<std::string_view> known;
  for (const DecoderFamily& family : kFamilies) {
    if (model_type.is_set() && model_type.text() == family.model_type) return family;
    known.push_back(family.model_type);
  }
  known.insert(known.end(), {"gpt2", "bert"});
  model_type.reject(fmt::format("use a model of one of these types: {}", fmt::join(known, ", ")));
}

}  // namespace spillway
