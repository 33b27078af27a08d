#include "optim/run/checkpointing.h"

#include <algorithm>

#include "chunks/checkpoint/snapshot.h"
#include "runtime/base/units.h"
#include "runtime/io/file.h"
#include "runtime/io/spill_file.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr double kSecondsToPrepare = 15;  // Before a save, to get a snapshot's memory.

SavedContent content_of(const Settings& options) {
  return options.no_save_optimizer ? SavedContent::kWeights : SavedContent::kAll;
}

double seconds_between_saves(const Settings& options) { return 60 * options.save_minutes; }

// A resume keeps the metrics up to its checkpoint, so they must outlast a power cut as well.
void sync_metrics(const fs::path& path) {
  if (fs::is_regular_file(path)) File::open(path).sync();
}

SaverOptions saver_options(const Blueprint& blueprint, const Plan& plan, const RunFolder& run, const Exporter& exporter,
                           const Reference& reference) {
  return {blueprint.options().keep_last, blueprint.options().no_background_save ? 0 : spare_host_bytes(blueprint, plan),
          [&exporter, &reference, metrics = run.metrics()](const fs::path& folder) {
            exporter.add_model_files(folder);
            reference.write(folder);
            sync_metrics(metrics);
          },
          blueprint.notify(), &blueprint.world()};
}

int64_t bytes_in(const fs::path& folder) {
  int64_t bytes = 0;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder, absent)) {
    if (entry.is_regular_file()) bytes += static_cast<int64_t>(entry.file_size());
  }
  return bytes;
}

int64_t expected_saves(const Settings& options, const Plan& plan, int64_t steps) {
  if (steps == 0) return 0;
  if (!saves_regularly(options)) return options.stop_after ? 1 : 0;
  if (options.save_every) return 1 + ceil_div(steps - 1, *options.save_every);
  const double intervals = plan.step_seconds * static_cast<double>(steps) / seconds_between_saves(options);
  return 1 + static_cast<int64_t>(std::min(static_cast<double>(steps - 1), intervals));
}

}  // namespace

int64_t spare_host_bytes(const Blueprint& blueprint, const Plan& plan) {
  const Budget budget = blueprint.problem().budget;
  const Footprint& used = plan.footprint;
  const fs::path& folder = blueprint.options().offload_dir;
  const bool spills_to_memory = used.disk > 0 && !folder.empty() && examine_disk(folder).is_memory;
  const int64_t host = used.host + (spills_to_memory ? used.disk : 0);
  return std::min(budget.host - host, budget.together - host - used.device);
}

int64_t run_checkpoint_bytes(const Blueprint& blueprint) {
  if (blueprint.options().no_save) return 0;
  std::vector<Parameter> saved = blueprint.step().graph().parameters();
  if (const Lora lora = blueprint.model().lora(blueprint.options()); lora.rank > 0) {
    for (Parameter& parameter : saved)
      std::erase_if(parameter.parts, [&](const TensorInfo& tensor) { return !lora.owns(tensor.name); });
  }
  return checkpoint_bytes(saved, blueprint.step().format(), content_of(blueprint.options()));
}

void check_disk_for_run(const Blueprint& blueprint, const Plan& plan, const RunFolder& folder, int64_t steps_left,
                        int64_t export_bytes, int64_t added_to_checkpoint) {
  const Settings& options = blueprint.options();
  const CheckpointSeries series = folder.checkpoints();
  const int64_t saves = expected_saves(options, plan, steps_left);
  if (options.no_save) return;
  // The spill files are not there yet, and they stay until the export is written.
  const bool shared =
      plan.footprint.disk > 0 && examine_disk(options.offload_dir).identity == examine_disk(series.folder()).identity;
  const int64_t spilled = shared ? plan.footprint.disk * blueprint.host().ranks : 0;
  const std::string beside = shared ? fmt::format(" beside {} of offloaded state", format_bytes(spilled)) : "";
  if (saves == 0) {
    if (shared)
      require_free_disk(series.folder(), export_bytes + spilled,
                        fmt::format("an export of {}{}", format_bytes(export_bytes), beside));
    return;
  }
  // Those that are there now give their room to later ones. An old one goes only after a new one is whole.
  int64_t present = 0;
  for (const int64_t step : series.steps()) present += bytes_in(series.path_of(step));
  const int64_t each = run_checkpoint_bytes(blueprint) + added_to_checkpoint;
  const auto growth = [&](int64_t kept) { return std::min(saves * each, kept * each - present); };
  const int64_t needed = std::max({each, growth(options.keep_last + 1), growth(options.keep_last) + export_bytes});
  try {
    require_free_disk(series.folder(), needed + spilled,
                      fmt::format("the run, with checkpoints of {} and an export of {}{},", format_bytes(each),
                                  format_bytes(export_bytes), beside));
  } catch (const Refusal& refusal) {
    refuse("{}. --keep-last 1 and --no-save-optimizer need less, and --save-every 0 writes only the export",
           refusal.what());
  }
}

Checkpointing::Checkpointing(const Blueprint& blueprint, Session& session, const RunFolder& folder,
                             const Exporter& exporter, const Reference& reference, RunSettings settings,
                             int64_t total_steps)
    : blueprint_(blueprint),
      session_(session),
      exporter_(exporter),
      record_{.settings = std::move(settings)},
      total_steps_(total_steps),
      snapshot_bytes_(snapshot_bytes(state())),
      diverged_(folder.diverged()),
      saver_options_(saver_options(blueprint, session.plan(), folder, exporter, reference)),
      saver_(folder.checkpoints(), saver_options_) {
  exporter.describe(record_);
  record_.step = session.progress().steps;
}

RankState Checkpointing::state() const {
  return exporter_.with_stored(rank_state(session_.state(), blueprint_.step().graph().parameters(),
                                          blueprint_.step().format(), content_of(blueprint_.options())));
}

const RunRecord& Checkpointing::record(const LoopState& loop) {
  record_progress(record_, session_.progress(), loop);
  return record_;
}

bool Checkpointing::is_due(double step_seconds) {
  saver_.poll();
  const Settings& options = blueprint_.options();
  if (!saves_regularly(options)) return false;
  const int64_t step = session_.progress().steps;
  // By the first rank's clock, so that all decide alike.
  const double seconds_left =
      all_gather_value(blueprint_.world(), seconds_between_saves(options) - since_save_.seconds()).front();
  const double steps_to_save = options.save_every ? static_cast<double>(round_up(step, *options.save_every) - step)
                                                  : std::ceil(seconds_left / step_seconds);
  const int64_t last = std::min(total_steps_, options.stop_after > step ? *options.stop_after : total_steps_);
  if (steps_to_save <= 0) return true;
  if (steps_to_save < static_cast<double>(last - step) && (steps_to_save - 1) * step_seconds < kSecondsToPrepare) {
    saver_.prepare(snapshot_bytes_);
  }
  return false;
}

void Checkpointing::save_in_background(const LoopState& loop) {
  saver_.save_in_background(state(), record(loop));
  since_save_.lap();
}

void Checkpointing::save_now(const LoopState& loop) {
  saver_.wait();
  if (record_.step != session_.progress().steps) saver_.save(state(), record(loop));
}

fs::path Checkpointing::save_diverged(const LoopState& loop) {
  SaverOptions options = saver_options_;
  options.keep_last = 1;
  CheckpointSaver(diverged_, options).save(state(), record(loop));
  return diverged_.path_of(record_.step);
}

}  // namespace spillway
