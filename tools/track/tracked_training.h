#pragma once

#include "optim/run/train.h"

namespace spillway {

// train(), which also reports to the trackers that --track names. One that cannot be used is refused before anything
// else; one that fails later costs a warning, and not the run.
bool train_tracked(const Settings& settings, World& world, const Notify& notify, TrainObserver observer = {});

}  // namespace spillway
