#include "optim/run/driven_session.h"

#include <algorithm>

#include "chunks/checkpoint/saver.h"
#include "optim/run/plan_report.h"
#include "optim/run/resuming.h"
#include "optim/run/run_lock.h"
#include "optim/run/run_record.h"
#include "optim/run/traced.h"
#include "optim/session/setting_table.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

std::unique_ptr<Blueprint> open_blueprint(Settings settings, const Notify& notify, World* world,
                                          const ChatTokens& chat_tokens) {
  settings.open_ended = true;
  settings.lr_schedule = LearningRateShape::kConstant;
  settings.warmup = 0;
  std::shared_ptr<SourceModel> model;
  const std::unique_ptr<World> alone = make_lone_world();
  fail_together(world != nullptr ? *world : *alone, [&] {
    model = std::make_shared<SourceModel>(settings, true, notify);
    model->set_chat_tokens(chat_tokens);
  });
  return std::make_unique<Blueprint>(std::move(settings), Blueprint::Purpose::kRun, notify, world, std::move(model));
}

// The user chooses the rows and the rate of each step, so only the rest has to stay as it was.
RunSettings settings_of(const Blueprint& blueprint, const SourceModel::Weights& weights) {
  RunSettings settings = run_settings(blueprint, weights);
  Settings any;
  for (const Setting& setting : setting_table(any)) {
    if (setting.of_loop) settings.erase(setting.key());
  }
  for (const char* key : {"batch", "seq-len", "lr"}) settings.erase(key);
  check_allowed_names(blueprint.options(), settings);
  return settings;
}

}  // namespace

DrivenSession::DrivenSession(Settings settings, const Notify& notify, World* world, const ChatTokens& chat_tokens)
    : blueprint_(open_blueprint(std::move(settings), notify, world, chat_tokens)),
      weights_(blueprint_->open_weights()),
      loader_(*blueprint_, weights_),
      exporter_(*blueprint_, weights_),
      settings_(settings_of(*blueprint_, weights_)) {
  fail_together(blueprint_->world(), [&] { loader_.open_start(); });
  Plan plan = blueprint_->plan();
  notify(plan_summary(*blueprint_, plan));
  session_ = blueprint_->make_session(std::move(plan), 1);
  exporter_.hold(loader_.load_start(*session_));
}

// In their order, so that the log-probabilities are too. Room that stays empty costs no work.
std::vector<Sequence> DrivenSession::packed(std::span<const Datum> data) const {
  const int64_t length = blueprint_->step().sequence_length();
  const int64_t vocabulary = blueprint_->config().vocabulary;
  std::vector<Sequence> sequences;
  int64_t room = 0;
  for (size_t index = 0; index < data.size(); ++index) {
    const auto& [tokens, targets, weights] = data[index];
    if (tokens.empty() || targets.size() != tokens.size() || weights.size() != tokens.size()) {
      refuse("row {} has {} tokens, {} targets and {} weights; give as many of each, and at least one", index,
             tokens.size(), targets.size(), weights.size());
    }
    if (std::ssize(tokens) > length)
      refuse("row {} has {} tokens, more than seq_len, {}; open the session with a larger one", index, tokens.size(),
             length);
    const Sequence alone = {Row{tokens, targets, nullptr, weights, true}};
    try {
      count_batch({&alone, 1}, {length, length}, vocabulary);
    } catch (const Refusal& refusal) {
      refuse("row {}: {}", index, refusal.what());
    }
    if (std::ssize(tokens) > room) {
      sequences.emplace_back();
      room = length;
    }
    sequences.back().push_back(alone.front());
    room -= std::ssize(tokens);
  }
  return sequences;
}

// Any pass, and any reading of the state, may run the last step's update, and nothing tells how far that came.
template <class Body>
decltype(auto) DrivenSession::keeping_state_whole(const Body& body) {
  if (torn_)
    fail("an earlier error may have left the weights half updated; resume from a checkpoint, or open a new session");
  try {
    return body();
  } catch (const Refusal&) {
    throw;
  } catch (const Interrupted&) {
    throw;
  } catch (...) {
    torn_ = true;
    throw;
  }
}

PassResult DrivenSession::forward(std::span<const Datum> data, PassOptions options) {
  options.log_probabilities = true;
  return keeping_state_whole([&] { return session_->forward(packed(data), options); });
}

PassResult DrivenSession::forward_backward(std::span<const Datum> data, PassOptions options) {
  options.log_probabilities = true;
  if (data.empty()) return {};
  return keeping_state_whole([&] { return session_->forward_backward(packed(data), options); });
}

// It changes no tensor yet, so its own errors leave the state whole.
UpdateResult DrivenSession::update(std::optional<double> learning_rate) {
  keeping_state_whole([] {});
  return session_->update(learning_rate);
}

fs::path DrivenSession::save(const fs::path& folder, bool overwrite) {
  if (session_->has_gradients()) refuse("a checkpoint holds no gradients; update first, and then save");
  keeping_state_whole([&] { session_->state(); });
  const CheckpointSeries series(folder / kSeriesFolder);
  fs::path path = series.path_of(session_->progress().steps);
  std::optional<RunLock> lock;
  on_first_rank(blueprint_->world(), [&] {
    std::error_code error;
    if (!overwrite && fs::exists(path, error))
      refuse("{} exists already; choose another folder, or ask to overwrite it", path.string());
    if (fs::create_directories(folder, error); error) refuse("cannot make {}: {}", folder.string(), error.message());
    lock.emplace(folder);
  });
  RunRecord record{.settings = settings_};
  exporter_.describe(record);
  record_progress(record, session_->progress(), {});
  const TrainingStep& step = blueprint_->step();
  CheckpointSaver(series, {.keep_last = INT64_MAX,
                           .add_files = [&](const fs::path& checkpoint) { exporter_.add_model_files(checkpoint); },
                           .notify = blueprint_->notify(),
                           .world = &blueprint_->world()})
      .save(exporter_.with_stored(
                rank_state(session_->state(), step.graph().parameters(), step.format(),
                           blueprint_->options().no_save_optimizer ? SavedContent::kWeights : SavedContent::kAll)),
            record);
  return path;
}

void DrivenSession::resume(const fs::path& checkpoint) {
  std::optional<CheckpointReader> reader;
  fail_together(blueprint_->world(), [&] {
    const fs::path folder = find_checkpoint(checkpoint);
    if (blueprint_->options().no_load_optimizer || lacks_moments(blueprint_->step(), reader.emplace(folder)))
      reader.emplace(folder, kWeightsOnly);
    loader_.check_base(*reader);
    require_allowed_changes(*blueprint_, *reader, settings_);
    loader_.check_tensors(*reader);
    recorded_progress(reader->record());
    // Damage that showed only while loading would leave the session half changed.
    if (blueprint_->world().rank() == 0) reader->verify();
  });
  session_->drop_gradients();
  torn_ = true;
  loader_.load(*reader, *session_);
  restore_progress(*reader, *session_, blueprint_->notify());
  torn_ = false;
  exporter_.hold(reader->folder());
}

void DrivenSession::export_to(const ExportFolders& folders, bool overwrite) {
  if (!folders.adapter.empty() && blueprint_->options().lora_rank == 0)
    refuse("this session has no adapter, since it has no lora_rank");
  keeping_state_whole([&] { session_->state(); });
  on_first_rank(blueprint_->world(), [&] {
    for (const fs::path& folder : {folders.model, folders.adapter}) {
      std::error_code absent;
      if (overwrite || folder.empty() || !fs::exists(folder, absent) || fs::is_empty(folder, absent)) continue;
      refuse("{} is not empty; choose another folder, or ask to overwrite it", folder.string());
    }
    exporter_.check(folders);
  });
  exporter_.write(*session_, folders);
}

TraceReport DrivenSession::trace() const {
  return trace_report(*blueprint_, session_->plan(), trace_step(session_->plan()));
}

}  // namespace spillway
