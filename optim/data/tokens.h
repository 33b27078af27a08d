#pragma once

#include <cstdint>
#include <filesystem>

#include "optim/data/dataset.h"
#include "optim/data/token_file.h"
#include "runtime/base/error.h"

namespace spillway::data {

// Of the tokenizer and chat template files in a model folder, or 0 if it has no tokenizer.
uint64_t tokenizer_hash(const std::filesystem::path& model_folder);

// The tokens of `options.file`: the file itself if it is a token file, else from the cache, else made now.
TokenFile load_tokens(const DataOptions& options, const Notify& notify);

// Writes them to `out`, leaving the cache alone.
void write_tokens(const DataOptions& options, const File& out, const Notify& notify);

}  // namespace spillway::data
