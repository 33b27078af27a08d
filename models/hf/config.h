#pragma once

#include <filesystem>

#include "models/hf/model_files.h"
#include "models/model_config.h"

namespace spillway {

// By the config's family. Refuses other quantisations than ours, and an architecture that exists only as the folder's
// own code.
ModelConfig read_model_config(const Json& config);

// As training sees the folder, with rows for the tokens that were added to its tokenizer.
ModelConfig read_model_config(const std::filesystem::path& folder);

// The language model's settings: those under text_config where it lies inside a model that also sees.
Json text_config(const Json& config);

// The type that config.json gives the weights; fp32 if it names none.
DType configured_dtype(const Json& config);

// The text of an export's config.json: the source's, with the new type, in a form that transformers 4 and 5 read alike.
std::string exported_config(const Json& source, DType type);

}  // namespace spillway
