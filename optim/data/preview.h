#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "optim/data/dataset.h"
#include "runtime/base/error.h"

namespace spillway {

// The first `rows` rows as training sees them, with their targets marked, and then the counts. Safe to print on a
// terminal. Rows appear as text if the model folder has a tokenizer, and as ids if not.
std::string preview_data(const DataOptions& options, int64_t rows, const Notify& notify);

// Writes the tokens of `options.file` as a token file, whole or not at all. It serves any sequence length. Replaces an
// earlier token file, and no other file.
void write_token_file(const DataOptions& options, const std::filesystem::path& out, const Notify& notify);

}  // namespace spillway
