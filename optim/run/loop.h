#pragma once

#include "optim/run/best_model.h"
#include "optim/run/checkpointing.h"
#include "optim/run/evaluation.h"
#include "optim/run/health.h"
#include "optim/run/pace.h"
#include "optim/run/run_log.h"
#include "optim/run/train.h"

namespace spillway {

// A run that is ready for its next step.
struct Loop {
  // Steps, evaluates and saves until the run ends or is stopped, and returns whether it has ended. Throws if it
  // diverged or learned nothing, or after a signal.
  bool advance();

  const Blueprint& blueprint;
  const RunFolder& folder;
  const TrainObserver& observer;
  const Dataset& data;
  const Objective& objective;
  const Evaluator& evaluator;
  Health& health;
  Session& session;
  RunLog& log;
  PaceWatch& pace;
  Checkpointing& checkpoints;
  BestModel& best;
  int64_t total_steps;
  LoopState state;

 private:
  int64_t step() const { return session.progress().steps; }
  bool signalled() const;
  bool stopped() const;
  void evaluate_if_due() const;
  void take_step(bool is_last);
  void require_health(bool at_end) const;
  std::string last_good_checkpoint() const;
  std::string how_to_resume() const;
};

}  // namespace spillway
