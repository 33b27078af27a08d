#pragma once

// Where an export may go.

#include <filesystem>

namespace spillway {

// Refuses an `out` whose replacement would change the model in `source`: it is or holds that folder, or holds a file
// that the model's links lead to or through.
void check_apart(const std::filesystem::path& source, const std::filesystem::path& out);

// It must be new, empty or a model's folder, and not in the hub's cache.
void check_model_destination(const std::filesystem::path& out);

// It must be a folder that holds no model, since transformers would load the adapter with that.
void check_adapter_destination(const std::filesystem::path& out);

// Whether an entry of a model's folder is one that an export writes or replaces.
bool is_part_of_export(const std::filesystem::path& name);

}  // namespace spillway
