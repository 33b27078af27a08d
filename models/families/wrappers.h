#pragma once

// Models that also see or hear. Only their language model is trained, and the rest passes through to the export.

#include "models/layers/decoder.h"
#include "runtime/io/json.h"

namespace spillway::families {

struct Wrapper {
  std::string_view type;
  std::string_view architecture;
  std::string_view text_type;
  bool takes_any_decoder = false;  // Then text_type is only the default.
};

constexpr Wrapper kWrappers[] = {
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"},
    {"gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"},
    {"gemma4", "Gemma4ForConditionalGeneration", "gemma4_text"},
    {"gemma4_unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"},
    {"mistral3", "Mistral3ForConditionalGeneration", "mistral", true},
};

// The language model under the names that it has inside the wrapper, whose config this is.
Decoder wrap(Decoder text, const Wrapper& wrapper, const Json& config);

}  // namespace spillway::families
