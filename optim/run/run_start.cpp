#include "optim/run/run_start.h"

#include <algorithm>

#include "chunks/state/state_dict.h"
#include "optim/run/run_record.h"
#include "optim/session/setting_table.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

void check_allowed_names(const Settings& options, const RunSettings& settings) {
  for (const std::string& name : options.allow_change) {
    if (settings.contains(name) || name == "steps") continue;
    std::string names;
    for (const auto& setting : settings) names += setting.first + ", ";
    refuse("--allow-change {} names no setting that a resume checks; those are {}and steps", name, names);
  }
}

// Each rank reads only its own pieces, so damage that one finds must stop them all.
void load_on_all_ranks(const CheckpointReader& checkpoint, Session& session) {
  std::string found;
  try {
    load_checkpoint(checkpoint, session.state());
  } catch (const DamagedCheckpoint& damage) {
    found = damage.what();
  }
  for (const std::string& damage : session.world().all_gather(found)) {
    if (!damage.empty()) throw DamagedCheckpoint(damage);
  }
}

}  // namespace

RunStart::RunStart(const Blueprint& blueprint, CheckpointSeries series, RunSettings settings, int64_t sequences)
    : blueprint_(blueprint),
      series_(std::move(series)),
      settings_(std::move(settings)),
      sequences_(sequences),
      candidates_(series_.steps()) {
  const Settings& options = blueprint.options();
  check_allowed_names(options, settings_);
  if (!candidates_.empty()) {
    open_newest();
    return;
  }
  if (options.require_checkpoint) {
    refuse("--require-checkpoint was given, but {} has none; check --out", series_.folder().string());
  }
  total_steps_ = spillway::total_steps(options, sequences, 0, {});
  if (options.init_from.empty()) return;
  checkpoint_ = std::make_unique<CheckpointReader>(find_checkpoint(options.init_from), kWeightsOnly);
  checkpoint_->require_tensors(blueprint.step().graph().tensors());
}

std::string RunStart::origin() const {
  if (!checkpoint_) return "the model";
  return fmt::format("a checkpoint of step {} (fingerprint {:016x})", checkpoint_->record().step,
                     Hash().add(checkpoint_->manifest().text()).value());
}

void RunStart::open_newest() {
  const std::span<const Field> fields =
      blueprint_.options().no_load_optimizer ? std::span<const Field>(kWeightsOnly) : kSavedFields;
  while (tried_ < candidates_.size()) {
    try {
      checkpoint_ = std::make_unique<CheckpointReader>(series_.path_of(candidates_[tried_]), fields);
      accept_checkpoint();
      // All tensors share one bias correction, which is right only if their moments have one age.
      if (lacks_moments()) checkpoint_ = std::make_unique<CheckpointReader>(checkpoint_->folder(), kWeightsOnly);
      return;
    } catch (const DamagedCheckpoint& damage) {
      pass_over(damage);
    }
  }
  refuse("no checkpoint in {} verifies; restore one from a copy, or choose another --out to start again",
         series_.folder().string());
}

void RunStart::pass_over(const DamagedCheckpoint& damage) {
  blueprint_.notify()(
      fmt::format("warning: passing over {}: {}", series_.path_of(candidates_[tried_++]).string(), damage.what()));
}

void RunStart::accept_checkpoint() {
  const RunRecord& record = checkpoint_->record();
  if (record.step != candidates_[tried_]) throw DamagedCheckpoint(fmt::format("it holds step {}", record.step));
  step_ = record.step;
  position_ = recorded_position(record);
  const RunSettings of_order = shown_settings({}, Constancy::kOverEpoch);
  for (const std::string& name : changed_settings(record.settings, settings_)) {
    if (of_order.contains(name)) position_.sequence = 0;
  }
  if (total_steps_ == 0) total_steps_ = spillway::total_steps(blueprint_.options(), sequences_, step_, position_);
  check_settings();
  checkpoint_->require_tensors(blueprint_.step().graph().tensors());
  if (step_ > total_steps_) {
    refuse("{} is past the end of this run; raise --steps or --epochs", checkpoint_->folder().string());
  }
}

void RunStart::check_settings() {
  const RunSettings& before = checkpoint_->record().settings;
  const RunSettings now = with_length(settings_, blueprint_.options(), total_steps_);
  std::string changes;
  std::string flags;
  for (const std::string& name : changed_settings(before, now)) {
    if (step_ == total_steps_ && name != "steps") {
      refuse("{}, but {} is the run's last step. Raise --steps or --epochs, or start another --out with --init-from",
             describe_change(name, before, now), checkpoint_->folder().string());
    }
    if (std::ranges::count(blueprint_.options().allow_change, name) > 0) {
      blueprint_.notify()(fmt::format("As allowed, {}.", describe_change(name, before, now)));
    } else {
      changes += fmt::format("  {}\n", describe_change(name, before, now));
      flags += " --allow-change " + name;
    }
  }
  if (changes.empty()) return;
  refuse("{} was saved with other settings:\n{}Give the earlier ones, choose another --out, or go on with{}",
         checkpoint_->folder().string(), changes, flags);
}

bool RunStart::lacks_moments() const {
  return std::ranges::any_of(
      tensors_with(Field::kFirstMoment, blueprint_.step().graph().parameters(), blueprint_.step().format()),
      [&](const TensorInfo& tensor) { return !checkpoint_->has(Field::kFirstMoment, tensor.name); });
}

void RunStart::restore_progress(Session& session) const {
  Progress progress = recorded_progress(checkpoint_->record());
  if (progress.loss_scale.dynamic != session.progress().loss_scale.dynamic) {
    progress.loss_scale = session.progress().loss_scale;
  }
  if (lacks_moments()) {
    blueprint_.notify()("warning: the moments of all tensors start again from zero");
    progress.updates_before_moments = progress.updates;
  }
  session.restore(progress);
}

DataPosition RunStart::load(Session& session, const TensorSource& model_weights) {
  if (!checkpoint_) {
    session.state().load(Field::kWeight, model_weights);
    return {};
  }
  for (;;) {
    try {
      load_on_all_ranks(*checkpoint_, session);
      if (!candidates_.empty()) restore_progress(session);
      break;
    } catch (const DamagedCheckpoint& damage) {
      if (candidates_.empty()) throw;
      pass_over(damage);
      open_newest();
    }
  }
  blueprint_.notify()(fmt::format("{} {}.", candidates_.empty() ? "Starting from the weights of" : "Resuming from",
                                  checkpoint_->folder().string()));
  checkpoint_.reset();  // Open files would hold their disk space after they are deleted.
  return position_;
}

void RunStart::set_damaged_aside() const {
  for (size_t index = 0; index < tried_; ++index) {
    blueprint_.notify()(
        fmt::format("Kept what is damaged as {}; it can be deleted.", series_.set_aside(candidates_[index]).string()));
  }
}

}  // namespace spillway
