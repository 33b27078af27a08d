#pragma once

#include <map>

#include "optim/session/settings.h"
#include "runtime/base/error.h"
#include "runtime/ranks/world.h"

namespace spillway {

// For a program that holds a run inside it. Each may be left out.
struct TrainObserver {
  // On the first rank, once nothing can be refused any more, with the settings that a resume compares.
  std::function<void(const std::map<std::string, std::string>& settings, int64_t step, int64_t total_steps)> on_start;
  Notify on_metrics;                 // On the first rank, with each line of metrics.jsonl.
  std::function<bool()> wants_stop;  // Asked between steps. The run then saves and returns.
  bool handles_signals = true;       // While it lasts, a signal makes it save and throw.
};

// `spillway train`. Whatever can be refused is refused before the first step. Returns whether the run is finished.
bool train(const Settings& given, World& world, const Notify& notify, const TrainObserver& observer = {});

}  // namespace spillway
