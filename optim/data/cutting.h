#pragma once

#include <cstdint>
#include <functional>

#include "optim/data/dataset.h"
#include "optim/data/masking.h"
#include "optim/data/token_file.h"

namespace spillway::data {

// Turns the records of a token file into rows of at most the sequence length, each with a target, and passes them to
// `keep` with the number of their targets. Checks every token against the vocabulary. Returns what was cut and dropped.
// With `masking`, the targets are those that it will hide, and the pieces of a long text leave room for its frame.
DataStats cut_rows(const TokenFile& tokens, const DataOptions& options, const Masking* masking,
                   const std::function<void(const Row&, int64_t targets, bool is_piece)>& keep);

// Checks the vocabulary alone.
void check_vocabulary(const TokenFile& tokens, const DataOptions& options);

}  // namespace spillway::data
