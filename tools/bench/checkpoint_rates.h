#pragma once

#include <string>

#include "optim/session/settings.h"
#include "runtime/base/error.h"

namespace spillway {

// Saves and loads a run with random weights and data, in a folder within --out that is removed afterwards. Returns a
// table of the disk's own rates, those of a checkpoint, and what a save costs training in time and memory.
std::string measure_checkpoints(Settings options, const Notify& notify);

}  // namespace spillway
