#pragma once

// How a run's progress is kept in a checkpoint. Random numbers need no more than the seed and the step.

#include "chunks/checkpoint/manifest.h"
#include "optim/run/data_position.h"
#include "optim/session/session.h"

namespace spillway {

// What the loop knows beside the session.
struct LoopState {
  DataPosition position;
  std::optional<double> first_loss;
};

void record_progress(RunRecord& record, const Progress& progress, const LoopState& loop);

Progress recorded_progress(const RunRecord& record);
LoopState recorded_loop(const RunRecord& record);

}  // namespace spillway
