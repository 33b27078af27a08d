#pragma once

#include <optional>

#include "optim/data/dataset.h"
#include "optim/run/objective.h"
#include "optim/session/blueprint.h"

namespace spillway {

// The loss on rows that are not trained on: before the first step, at intervals, and after the last.
class Evaluator {
 public:
  // The data must outlive it. Without any, nothing is ever due.
  Evaluator(const Blueprint& blueprint, const std::optional<Dataset>& data);

  std::string data_name() const { return data_ ? "rows with fingerprint " + data_->fingerprint() : "left out"; }
  bool due_after(int64_t step, int64_t total_steps) const;

  // Over the whole of the data. Empty if `stopped` said so first.
  std::optional<Measure> run(Session& session, const Objective& objective, const std::function<bool()>& stopped) const;

 private:
  const std::optional<Dataset>& data_;
  std::optional<int64_t> every_;
};

}  // namespace spillway
