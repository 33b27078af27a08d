#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "optim/data/corpus.h"
#include "optim/data/dataset.h"
#include "runtime/base/error.h"

namespace spillway {

// The first `rows` rows as training sees them, with their targets marked, and then the counts. Safe to print on a
// terminal. Rows appear as text if the model folder has a tokenizer, and as ids if not.
std::string preview_data(const Dataset& dataset, const DataOptions& options, int64_t rows, const Notify& notify);

// Refuses a name that is taken by anything but a token file.
void check_token_file_name(const std::filesystem::path& out);

// Writes the corpus, with its weights applied, as a token file, whole or not at all. It serves any sequence length.
void write_token_file(const data::Corpus& corpus, const DataOptions& options, const std::filesystem::path& out);

}  // namespace spillway
