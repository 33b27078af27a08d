#pragma once

#include <filesystem>

#include "models/decoder_config.h"

namespace spillway {

// Reads config.json as transformers does, with each family's defaults. A setting that would change the arithmetic in a
// way that DecoderConfig cannot express is refused by name.
DecoderConfig read_decoder_config(const std::filesystem::path& folder);

}  // namespace spillway
