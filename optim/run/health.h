#pragma once

#include <optional>

#include "optim/data/dataset.h"
#include "optim/run/run_record.h"

namespace spillway {

// Tells a model that training has ruined from one that is worth saving, by its cross-entropy on rows that it was
// trained on. All ranks make the same calls, and get the same answers.
class Health {
 public:
  // Both must outlive it.
  Health(Session& session, const Dataset& data, int64_t vocabulary);

  void before_first_step(LoopState& state) const;
  void after_step(const StepResult& result, LoopState& state);

  // Why the present weights count as diverged, if they do. It runs a short forward pass, since no step has seen the
  // last update.
  std::optional<std::string> divergence(const LoopState& state);

  // Why a run that has reached its end did not learn up to there.
  std::optional<std::string> stall() const;

 private:
  double loss_at(DataPosition position) const;
  int sequences() const;
  double limit(const LoopState& state) const;

  Session& session_;
  const Dataset& data_;
  double guessing_;  // The loss of a model that knows nothing.
  Progress start_;
  double spike_ = 0;  // The highest loss over the limit since the weights were last found well.
};

}  // namespace spillway
