#include "optim/run/resuming.h"

#include <algorithm>

#include "chunks/state/state_dict.h"
#include "optim/run/run_record.h"

namespace spillway {

void check_allowed_names(const Settings& options, const RunSettings& settings) {
  for (const std::string& name : options.allow_change) {
    if (settings.contains(name) || name == "steps") continue;
    std::string names;
    for (const auto& setting : settings) names += setting.first + ", ";
    refuse("--allow-change {} names no setting that a resume checks; those are {}and steps", name, names);
  }
}

void require_allowed_changes(const Blueprint& blueprint, const CheckpointReader& checkpoint, const RunSettings& now,
                             std::string_view or_else) {
  const RunSettings& before = checkpoint.record().settings;
  std::string changes;
  std::string flags;
  for (const std::string& name : changed_settings(before, now)) {
    const std::vector<std::string>& allowed = blueprint.options().allow_change;
    const std::string flag = name == kTensorsIdentity ? kSampledIdentity : name;
    if (std::ranges::count(allowed, flag) > 0) {
      blueprint.notify()(fmt::format("As allowed, {}.", describe_change(name, before, now)));
    } else {
      changes += fmt::format("  {}\n", describe_change(name, before, now));
      flags += " --allow-change " + flag;
    }
  }
  if (changes.empty()) return;
  refuse("{} was saved with other settings:\n{}Give the earlier ones, {}or go on with{}", checkpoint.folder().string(),
         changes, or_else, flags);
}

bool lacks_moments(const TrainingStep& step, const CheckpointReader& checkpoint) {
  return std::ranges::any_of(
      tensors_with(Field::kFirstMoment, step.graph().parameters(), step.format()),
      [&](const TensorInfo& tensor) { return !checkpoint.has(Field::kFirstMoment, tensor.name); });
}

void restore_progress(const CheckpointReader& checkpoint, Session& session, const Notify& notify) {
  Progress progress = recorded_progress(checkpoint.record());
  if (progress.loss_scale.dynamic != session.progress().loss_scale.dynamic) {
    progress.loss_scale = session.progress().loss_scale;
  }
  if (lacks_moments(session.training_step(), checkpoint)) {
    notify("warning: the moments of all tensors start again from zero");
    progress.updates_before_moments = progress.updates;
  }
  session.restore(progress);
}

}  // namespace spillway
