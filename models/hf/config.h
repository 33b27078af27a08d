#pragma once

#include <filesystem>

#include "models/families/decoder_config.h"
#include "models/model_config.h"
#include "runtime/io/json.h"

namespace spillway {

constexpr const char* kConfigFile = "config.json";

// The folder's config.json, whatever the family. Refuses a folder that is not a model's.
Json read_config_file(const std::filesystem::path& folder);

// Reads config.json as transformers does, with each family's defaults. A setting that would change the arithmetic in a
// way that the family's graph cannot express is refused by name.
ModelConfig read_model_config(const std::filesystem::path& folder);

// The same for a Llama-like family alone.
DecoderConfig read_decoder_config(const std::filesystem::path& folder);

}  // namespace spillway
