#pragma once

// What a run settled at its start, and keeps for its life although the flags do not say it.

#include "optim/run/run_settings.h"

namespace spillway {

// Gives the flags that are left out the run's sequence length, batch, date and hub commit.
Settings with_earlier_choices(Settings given, const RunSettings& earlier);

// What to record for that, beside the settings that a resume compares.
RunSettings choices_to_keep(const Settings& given, const Blueprint& blueprint, const RunSettings& earlier);

// The value of "init-from" among those settings. A run under way has its own checkpoints, so the folder that it started
// from may since have changed or gone.
std::string start_identity(const Settings& given, const RunSettings& earlier, bool has_ended);

}  // namespace spillway
