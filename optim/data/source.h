#pragma once

#include <filesystem>

#include "optim/data/file.h"
#include "optim/data/token_file.h"
#include "runtime/base/error.h"

namespace spillway::data {

enum class SourceKind { kTokenRows, kTextRows, kPlainText };

// By the name and the start of the file, and for JSON by its first row.
SourceKind kind_of(const File& source);

// Adds the rows of the source to the writer. Token rows need no model folder and no Python.
void convert(const File& source, SourceKind kind, const std::filesystem::path& model_folder, TokenWriter& writer,
             const Notify& notify);

}  // namespace spillway::data
