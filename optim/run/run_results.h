#pragma once

// The model and the adapter that a run leaves.

#include "optim/run/exporter.h"
#include "optim/run/run_folder.h"

namespace spillway {

bool writes_merged_model(const Blueprint& blueprint);  // Under LoRA, if the disk has room.
ExportFolders results_of(const Blueprint& blueprint, const RunFolder& folder);

// All ranks call it, after the last step.
void write_results(const Blueprint& blueprint, const Exporter& exporter, Session& session, const RunFolder& folder);

// For a run that has finished already.
std::string describe_results(const RunFolder& folder);

}  // namespace spillway
