#pragma once

// Each family reads its config.json as transformers does. A setting that would change the arithmetic in a way that its
// graph does not express is refused by name.

#include "models/layers/decoder.h"
#include "runtime/io/json.h"

namespace spillway::families {

Decoder llama(const Json& config);
Decoder mistral(const Json& config);
Decoder qwen2(const Json& config);
Decoder qwen3(const Json& config);
Decoder mixtral(const Json& config);
Decoder qwen3_moe(const Json& config);
Decoder qwen3_5(const Json& config);
Decoder qwen3_5_moe(const Json& config);
Decoder gemma3(const Json& config);
Decoder gemma4(const Json& config);
Decoder gemma4_unified(const Json& config);
Decoder gpt_oss(const Json& config);
Decoder ministral3(const Json& config);
Decoder phi3(const Json& config);
Decoder olmo3(const Json& config);
Decoder smollm3(const Json& config);
Decoder granite(const Json& config);
Decoder granite4(const Json& config);
ModelConfig gpt2(const Json& config);
ModelConfig bert(const Json& config);

// Mistral's, which Ministral 3 has too.
void mistral_layers(const Decoder& model, DecoderGraph& graph);

// By the family that model_type names, alone or inside a model that also sees. Refuses any other.
ModelConfig read(const Json& config);

}  // namespace spillway::families
