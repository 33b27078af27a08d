#pragma once

#include <filesystem>
#include <string>

#include "runtime/base/error.h"

namespace spillway {

// A folder is returned as it is. A hub name is downloaded into Hugging Face's cache: the configs, the tokenizer, the
// chat template and, if `with_weights`, the safetensors. Code and pickles are never fetched.
std::filesystem::path resolve_model(const std::string& folder_or_hub_name, bool with_weights, const Notify& notify);

}  // namespace spillway
