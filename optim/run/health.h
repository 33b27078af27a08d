#pragma once

#include <optional>

#include "optim/data/dataset.h"
#include "optim/run/data_position.h"
#include "optim/run/objective.h"

namespace spillway {

// Tells a model that training has ruined from one that is worth saving, by its loss on rows that it was trained on.
class Health {
 public:
  // All must outlive it.
  Health(Session& session, const Objective& objective, const Dataset& data, int64_t vocabulary)
      : session_(session), objective_(objective), data_(data), vocabulary_(vocabulary) {}

  // Why the present weights count as diverged, if they do. All ranks call it, and get the same answer. It runs a short
  // forward pass, since no step has seen the last update.
  std::optional<std::string> divergence(const DataPosition& position, std::optional<double> first_loss) const;

  // The same for a run that has reached its end without learning to the end.
  std::optional<std::string> stall() const;

 private:
  Session& session_;
  const Objective& objective_;
  const Dataset& data_;
  int64_t vocabulary_;
};

}  // namespace spillway
