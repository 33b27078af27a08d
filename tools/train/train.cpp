#include "tools/train/train.h"

#include "models/hf/adapter.h"
#include "models/hf/export.h"
#include "models/lora.h"
#include "runtime/units.h"
#include "tools/reports/plan_report.h"
#include "tools/train/checkpointing.h"
#include "tools/train/evaluation.h"
#include "tools/train/run_log.h"
#include "tools/train/run_start.h"
#include "tools/train/stop_signal.h"

namespace spillway {
namespace {

// A run that is ready for its next step.
struct Run {
  const Job& job;
  const Dataset& data;
  const Evaluator& evaluator;
  Trainer& trainer;
  RunLog& log;
  Checkpointing& checkpoints;
  int64_t total_steps;
  DataPosition position;

  int64_t step() const { return trainer.progress().steps; }
  bool signalled() const { return on_any_rank(job.world(), StopSignal::received()); }

  void evaluate_if_due() const {
    if (!evaluator.due_after(step(), total_steps) || log.has_evaluation(step())) return;
    if (const std::optional<Evaluation> result = evaluator.run(trainer)) log.add_evaluation(step(), *result);
  }

  void take_steps_up_to(int64_t last) {
    const int batch = job.options().batch;
    for (evaluate_if_due(); step() < last && !signalled(); evaluate_if_due()) {
      const StepResult result = trainer.step(data.batch(position.epoch, position.sequence, batch));
      const double seconds = log.add_step(step(), position.epoch + 1, result);
      position.advance(batch, data.sequences());
      if (step() < last && !signalled()) checkpoints.after_step(position, seconds);
    }
  }

  // Returns whether the run has reached its end.
  bool advance() {
    const RunOptions& options = job.options();
    std::optional<StopSignal> signal;
    if (saves_regularly(options)) signal.emplace();
    take_steps_up_to(std::min(total_steps, options.stop_after.value_or(total_steps)));
    if (step() == total_steps && !signalled()) {
      save_at_end();
      return true;
    }
    if (!options.no_save) checkpoints.save_now(position);
    if (signalled()) fail("a signal stopped the run after step {}; the same command resumes it", step());
    job.notify()(fmt::format("Stopped after step {} of {}; without --stop-after {} the run goes on.", step(),
                             total_steps, options.stop_after.value_or(0)));
    return false;
  }

  // The last checkpoint lets the run be extended. The model matters more, so a failure here does not end the run.
  void save_at_end() const {
    try {
      if (saves_regularly(job.options())) checkpoints.save_now(position);
    } catch (const Error& error) {
      job.notify()(fmt::format("warning: {}", error.what()));
    }
  }
};

// Frozen tensors have no master copy, so the export has them as they were trained with.
void warn_of_rounding(const Job& job, DType stored) {
  const DType working = job.step().format().weights;
  if (job.options().from_scratch || job.options().no_save || working == DType::kFp32 || working == stored) return;
  if (std::ranges::all_of(job.step().graph().parameters(), &Parameter::trainable)) return;
  job.notify()(
      fmt::format("warning: frozen tensors are rounded from {0} to {1}, in the export too; --precision {0} "
                  "keeps them as they are",
                  name_of(stored), name_of(working)));
}

// A hub name, or a path that holds from any folder.
std::string base_model_name(const RunOptions& options) {
  std::error_code no_folder;
  const std::filesystem::path folder = std::filesystem::canonical(options.model, no_folder);
  return no_folder ? options.model : folder.string();
}

}  // namespace

void train(const RunOptions& given, World& world, const Notify& notify) {
  const Stopwatch since_launch;
  RunFolder folder(given.out);
  on_first_rank(world, [&] { folder.claim(); });
  Job job(given, Job::Purpose::kRun, notify, &world);
  const RunOptions& options = job.options();
  const Job::Weights weights = job.open_weights();
  Dataset data = job.open_data();
  const Evaluator evaluator(job, data);
  const RunSettings settings = run_settings(job, data, *weights.source);
  require_ranks_agree(job, settings, evaluator.data_name());
  bool finished = false;
  on_first_rank(world, [&] { finished = folder.holds_finished(settings, options); });
  if (on_any_rank(world, finished)) {
    return notify(fmt::format("This run has finished already; its model is {}.", folder.final_model().string()));
  }
  notify(fmt::format("Data: {}", data.describe()));
  warn_of_rounding(job, weights.stored_type);
  RunStart start(job, folder.checkpoints(), settings, data.sequences());
  require_same_on_ranks(world, "the start, from --out or --init-from,", start.origin());
  const int64_t steps = start.total_steps();
  Plan plan = job.plan();
  notify(plan_summary(job, plan));

  const std::vector<TensorInfo> tensors = job.step().graph().tensors();
  const std::vector<TensorInfo> base = without_adapters(tensors);
  const DType export_type = options.export_dtype.value_or(weights.stored_type);
  on_first_rank(world, [&] {
    folder.clear_leftovers();
    if (!options.no_save) check_export(job.model_folder(), folder.final_model(), base, export_type);
    check_disk_for_run(job, plan, folder.checkpoints(), steps - start.step(), export_type);
    folder.create();
  });

  const std::unique_ptr<Trainer> trainer = job.make_trainer(std::move(plan), steps);
  const DataPosition position = start.load(*trainer, *weights.source);
  on_first_rank(world, [&] {
    start.set_damaged_aside();
    folder.mark_unfinished();
  });
  notify(fmt::format("Ready after {}.", format_seconds(since_launch.seconds())));

  RunSettings recorded = with_length(settings, options, steps);
  if (options.lora_alpha) recorded["lora-base"] = base_model_name(options);  // For exports; a resume does not check it.
  Checkpointing checkpoints(job, *trainer, folder, {.export_type = export_type, .settings = recorded}, steps);
  RunLog log(job, folder, start.step(), steps);
  Run run{job, data, evaluator, *trainer, log, checkpoints, steps, position};
  if (!run.advance() || options.no_save) return;
  const std::filesystem::path adapter = folder.path() / "adapter";
  read_on_first_rank(world, trainer->state(), Field::kWeight, [&](const TensorSource& trained) {
    const double alpha = options.lora_alpha.value_or(0);
    if (options.lora_alpha) export_adapter(adapter, tensors, trained, alpha, base_model_name(options));
    export_model(job.model_folder(), folder.final_model(), base, *with_adapters_merged(trained, tensors, alpha),
                 export_type);
    folder.mark_finished(settings, options);
  });
  if (options.lora_alpha) notify(fmt::format("Wrote {}.", adapter.string()));
  notify(fmt::format("Wrote {}.", folder.final_model().string()));
}

}  // namespace spillway
