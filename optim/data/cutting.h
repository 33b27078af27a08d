#pragma once

#include <cstdint>
#include <functional>

#include "optim/data/corpus.h"
#include "optim/data/dataset.h"
#include "optim/data/masking.h"

namespace spillway::data {

// Turns the records of a source into rows of at most the sequence length, each with a target, and passes them to
// `keep` with the number of their targets. The sides of a pair are kept both or neither. Checks every token against the
// vocabulary, warns of what was truncated or dropped, refuses if nothing is left, and adds to the counts in `stats`.
// With `masking`, the targets are those that it will hide, and the pieces of a long text leave room for its frame.
void cut_rows(const CorpusPart& part, const DataOptions& options, const Masking* masking,
              const std::function<void(const Row&, int64_t targets, bool is_piece)>& keep, DataStats& stats,
              const Notify& notify);

// "1 row", "2 rows".
std::string counted(int64_t count, std::string_view noun);

}  // namespace spillway::data
