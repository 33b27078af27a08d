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

// Fills in the sequence length and the batch where `settings` leave them out.
RunData open_run_data(Settings& settings, const SourceModel& model, const Notify& notify);

}  // namespace spillway
