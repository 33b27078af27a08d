#pragma once

#include <optional>

#include "optim/data/dataset.h"
#include "optim/session/source_model.h"

namespace spillway {

// The rows that a run trains on, and those that it measures its loss on.
struct RunData {
  Dataset training;
  std::optional<Dataset> evaluation;  // In order, from --eval-data or --eval-split.
  ChatTokens chat_tokens;
};

// How `settings` have the rows read, but for their length. Fills in the template's date.
DataOptions data_options(Settings& settings, const SourceModel& model);

// Where `settings` leave them out, makes the sequences long enough for `longest_row`, and the batch smaller to match.
void fill_in_lengths(Settings& settings, const ModelConfig& config, int64_t longest_row);

// Fills in the sequence length, the batch and the template's date where `settings` leave them out.
RunData open_run_data(Settings& settings, const SourceModel& model, const Notify& notify);

}  // namespace spillway
