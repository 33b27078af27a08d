#pragma once

#include <map>
#include <string>
#include <vector>

#include "optim/session/blueprint.h"

namespace spillway {

// What decides a run's result, by the name of its flag without the dashes. Placement, mesh and backend are not among
// it.
using RunSettings = std::map<std::string, std::string>;

// All but the data, the start and the run's length. `weights` are the model's own.
RunSettings run_settings(const Blueprint& blueprint, const SourceModel::Weights& weights);

// With the length, where the learning rate depends on it.
RunSettings with_length(RunSettings settings, const Settings& options, int64_t total_steps);

// Refuses, on all ranks, if any has other settings, another length or other evaluation data than the first.
void require_ranks_agree(const Blueprint& blueprint, RunSettings settings, const std::string& evaluation_data);

// The same for one value, which the refusal calls `what`.
void require_same_on_ranks(World& world, std::string_view what, const std::string& value);

// Of the settings that both have, since a later release may have more.
std::vector<std::string> changed_settings(const RunSettings& before, const RunSettings& now);

// "--batch was 4 and is now 8".
std::string describe_change(const std::string& name, const RunSettings& before, const RunSettings& now);

}  // namespace spillway
