#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "runtime/base/dtype.h"

namespace spillway {

// The text of an export's config.json: the source's, with the new type, in a form that transformers 4 and 5 read alike.
std::string exported_config(const std::filesystem::path& source_folder, DType type);

// The text of model.safetensors.index.json, from the file of each tensor.
std::string exported_index(const std::map<std::string, std::string>& files, int64_t elements, DType type);

}  // namespace spillway
