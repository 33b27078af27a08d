#pragma once

#include "optim/data/data_options.h"
#include "optim/data/source.h"
#include "optim/data/token_file.h"
#include "runtime/base/error.h"

namespace spillway::data {

// Whether the file is known, without Python, to start with a row of ids.
bool starts_with_ids(const std::filesystem::path& path, bool pairs);

// Adds the rows of the source's files to the writer, and returns whether the tokenizer was needed.
bool convert(const Source& source, const DataOptions& options, TokenWriter& writer, const Notify& notify);

}  // namespace spillway::data
