#include "optim/run/run_settings.h"

#include <algorithm>

#include "optim/session/setting_table.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

std::string frozen_set(const Graph& graph) {
  std::vector<std::string> names;
  for (const Parameter& parameter : graph.parameters()) {
    if (parameter.trainable) continue;
    for (const TensorInfo& part : parameter.parts) names.push_back(part.name);
  }
  if (names.size() <= 1) return names.empty() ? "nothing" : names[0];
  std::ranges::sort(names);
  Hash hash;
  for (const std::string& name : names) hash.add(name.size()).add(name);
  return fmt::format("{} and {} more (fingerprint {:016x})", names[0], names.size() - 1, hash.value());
}

// A release that had no such flag ran as if it were left out.
RunSettings with_later_flags(RunSettings recorded) {
  if (!recorded.contains("lora-rank")) return recorded;
  for (const auto& [name, value] : shown_settings({}, Constancy::kOverRun)) {
    if (name.starts_with("lora-") || name == "base-dtype") recorded.emplace(name, value);
  }
  return recorded;
}

}  // namespace

RunSettings run_settings(const Blueprint& blueprint, const SourceModel::Weights& weights) {
  RunSettings settings = shown_settings(blueprint.options(), Constancy::kOverRun);
  // These count by what they hold, and not by how they are named.
  for (const auto& [key, value] : weights.identity) settings[key] = value;
  settings["freeze"] = frozen_set(blueprint.step().graph());
  return settings;
}

RunSettings with_length(RunSettings settings, const Settings& options, int64_t total_steps) {
  if (options.lr_schedule != LearningRateShape::kConstant) settings["steps"] = std::to_string(total_steps);
  return settings;
}

void require_same_on_ranks(World& world, std::string_view what, const std::string& value) {
  const std::vector<std::string> all = world.all_gather(value);
  const auto other = std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all.front(); });
  if (other == all.end()) return;
  refuse("the ranks differ: {} is {} on rank 0, and {} on rank {}; give all the same flags and files", what,
         all.front(), *other, other - all.begin());
}

void require_ranks_agree(const Blueprint& blueprint, RunSettings settings, const std::string& evaluation_data) {
  settings["eval-data"] = evaluation_data;
  settings.merge(shown_settings(blueprint.options(), Constancy::kOverRanks));
  for (const auto& [name, value] : settings) require_same_on_ranks(blueprint.world(), "--" + name, value);
}

std::vector<std::string> changed_settings(const RunSettings& before, const RunSettings& now) {
  const RunSettings earlier = with_later_flags(before);
  std::vector<std::string> names;
  for (const auto& [name, value] : now) {
    if (earlier.contains(name) && earlier.at(name) != value) names.push_back(name);
  }
  if (std::ranges::count(names, kSampledIdentity) > 0) std::erase(names, kTensorsIdentity);
  return names;
}

std::string describe_change(const std::string& name, const RunSettings& before, const RunSettings& now) {
  return fmt::format("--{} was {} and is now {}", name, with_later_flags(before).at(name), now.at(name));
}

}  // namespace spillway
