#pragma once

// From a checkpoint to a session, for a run and for a session that its user drives.

#include "chunks/checkpoint/reader.h"
#include "optim/run/run_settings.h"

namespace spillway {

// Refuses an --allow-change that names none of the settings.
void check_allowed_names(const Settings& options, const RunSettings& settings);

// Refuses the settings that differ from the checkpoint's, unless --allow-change names them. `or_else` is a further
// remedy.
void require_allowed_changes(const Blueprint& blueprint, const CheckpointReader& checkpoint, const RunSettings& now,
                             std::string_view or_else = "");

// All tensors share one bias correction, which is right only if their moments have one age. So if any is missing, the
// checkpoint has to be opened for its weights alone.
bool lacks_moments(const TrainingStep& step, const CheckpointReader& checkpoint);

void restore_progress(const CheckpointReader& checkpoint, Session& session, const Notify& notify);

}  // namespace spillway
