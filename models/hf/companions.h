#pragma once

// The files of a model folder that are neither config nor weights: generation config, tokenizer, chat templates and
// licence. An export copies them.

#include <filesystem>
#include <vector>

namespace spillway {

// `name` is that of an entry directly in the model's folder.
bool is_companion(const std::filesystem::path& name);

// Relative to the folder. Refuses one that cannot be read.
std::vector<std::filesystem::path> companions_in(const std::filesystem::path& folder);

// Copies content and never links, so that the copy outlives the source or the hub's cache.
void copy_companions(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace spillway
