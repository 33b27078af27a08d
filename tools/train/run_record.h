#pragma once

// How a run's progress is kept in a checkpoint. Random numbers need no more than the seed and the step.

#include "chunks/checkpoint/manifest.h"
#include "optim/trainer.h"
#include "tools/train/data_position.h"

namespace spillway {

void record_progress(RunRecord& record, const TrainerProgress& progress, DataPosition position);

TrainerProgress recorded_progress(const RunRecord& record);
DataPosition recorded_position(const RunRecord& record);

}  // namespace spillway
