#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace spillway {

// What a source folder calls the model's tensors, by the graph's names. It has those that are spelled otherwise, and
// every tensor that fuses a layer's experts.
using StoredNames = std::map<std::string, std::string>;

// In a checkpoint's model folder, where there are any.
void write_stored_names(const std::filesystem::path& folder, const StoredNames& names);
StoredNames read_stored_names(const std::filesystem::path& folder);

}  // namespace spillway
