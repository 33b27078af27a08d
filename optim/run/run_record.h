#pragma once

// How a run's progress is kept in a checkpoint. Random numbers need no more than the seed and the step.

#include "chunks/checkpoint/manifest.h"
#include "optim/run/data_position.h"
#include "optim/session/session.h"

namespace spillway {

void record_progress(RunRecord& record, const Progress& progress, DataPosition position);

Progress recorded_progress(const RunRecord& record);
DataPosition recorded_position(const RunRecord& record);

}  // namespace spillway
