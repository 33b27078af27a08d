#include "optim/run/run_start.h"

#include <algorithm>

#include "optim/run/resuming.h"
#include "optim/session/setting_table.h"

namespace spillway {

RunStart::RunStart(const Blueprint& blueprint, const SourceModel::Weights& weights, const RunFolder& folder,
                   RunSettings settings, int64_t sequences)
    : blueprint_(blueprint),
      loader_(blueprint, weights),
      series_(folder.checkpoints()),
      settings_(std::move(settings)),
      sequences_(sequences),
      candidates_(folder.saved_steps()) {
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
  loader_.open_start();
}

std::string RunStart::origin() const {
  if (checkpoint_) return identity_of(*checkpoint_);
  return blueprint_.options().init_from.empty() ? "the model" : identity_of_start(blueprint_.options().init_from);
}

void RunStart::open_newest() {
  const std::span<const Field> fields =
      blueprint_.options().no_load_optimizer ? std::span<const Field>(kWeightsOnly) : kSavedFields;
  while (tried_ < candidates_.size()) {
    try {
      checkpoint_ = std::make_unique<CheckpointReader>(series_.path_of(candidates_[tried_]), fields);
      accept_checkpoint();
      if (lacks_moments(blueprint_.step(), *checkpoint_))
        checkpoint_ = std::make_unique<CheckpointReader>(checkpoint_->folder(), kWeightsOnly);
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
  loop_ = recorded_loop(record);
  const RunSettings of_order = shown_settings({}, Constancy::kOverEpoch);
  for (const std::string& name : changed_settings(record.settings, settings_)) {
    if (of_order.contains(name)) loop_ = {{loop_.position.epoch, 0}};
  }
  if (total_steps_ == 0) total_steps_ = spillway::total_steps(blueprint_.options(), sequences_, step_, loop_.position);
  loader_.check_base(*checkpoint_);
  check_settings();
  loader_.check_tensors(*checkpoint_);
  if (step_ > total_steps_) {
    refuse("{} is past the end of this run; raise --steps or --epochs", checkpoint_->folder().string());
  }
}

void RunStart::check_settings() {
  const RunSettings& before = checkpoint_->record().settings;
  const RunSettings now = with_length(settings_, blueprint_.options(), total_steps_);
  for (const std::string& name : changed_settings(before, now)) {
    if (step_ != total_steps_ || name == "steps") continue;
    refuse(
        "{}, but {} is the run's last step. Raise --steps or --epochs, start another --out with --init-from, or start "
        "afresh with --overwrite",
        describe_change(name, before, now), checkpoint_->folder().string());
  }
  require_allowed_changes(blueprint_, *checkpoint_, now, "choose another --out, ");
}

void RunStart::load_first_model(Session& session) {
  const std::filesystem::path& start = blueprint_.options().init_from;
  const std::string& first = settings_.at("init-from");
  if ((start.empty() ? kLeftOut : identity_of_start(start)) != first) {
    refuse("the new pairs need the model that this run started from; name that, {}, as --init-from", first);
  }
  loader_.open_start();
  loader_.load_start(session);
}

LoopState RunStart::load(Session& session) {
  if (!checkpoint_) {
    loaded_ = loader_.load_start(session);
    if (const std::filesystem::path& start = blueprint_.options().init_from; !start.empty())
      blueprint_.notify()(
          fmt::format("Starting from the weights of {}.", (loaded_.empty() ? start : loaded_).string()));
    return {};
  }
  for (;;) {
    try {
      loader_.load(*checkpoint_, session);
      restore_progress(*checkpoint_, session, blueprint_.notify());
      break;
    } catch (const DamagedCheckpoint& damage) {
      pass_over(damage);
      open_newest();
    }
  }
  blueprint_.notify()(fmt::format("Resuming from {}.", checkpoint_->folder().string()));
  loaded_ = checkpoint_->folder();
  checkpoint_.reset();  // Open files would hold their disk space after they are deleted.
  return loop_;
}

void RunStart::set_damaged_aside() const {
  for (size_t index = 0; index < tried_; ++index) {
    blueprint_.notify()(
        fmt::format("Kept what is damaged as {}; it can be deleted.", series_.set_aside(candidates_[index]).string()));
  }
}

}  // namespace spillway
