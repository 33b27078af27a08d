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
ModelConfig gpt2(const Json& config);
ModelConfig bert(const Json& config);

// By the family that model_type names. Refuses any other.
ModelConfig read(const Json& config);

}  // namespace spillway::families
