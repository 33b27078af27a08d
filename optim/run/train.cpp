#include "optim/run/train.h"

#include "models/adapters/lora.h"
#include "models/adapters/peft.h"
#include "models/hf/export.h"
#include "optim/run/checkpointing.h"
#include "optim/run/evaluation.h"
#include "optim/run/plan_report.h"
#include "optim/run/run_log.h"
#include "optim/run/run_start.h"
#include "runtime/base/units.h"
#include "runtime/host/stop_signal.h"

namespace spillway {
namespace {

// A run that is ready for its next step.
struct Run {
  const Blueprint& blueprint;
  const Dataset& data;
  const Evaluator& evaluator;
  Session& session;
  RunLog& log;
  Checkpointing& checkpoints;
  int64_t total_steps;
  DataPosition position;

  int64_t step() const { return session.progress().steps; }
  bool signalled() const { return on_any_rank(blueprint.world(), StopSignal::received()); }

  void evaluate_if_due() const {
    if (!evaluator.due_after(step(), total_steps) || log.has_evaluation(step())) return;
    if (const std::optional<Evaluation> result = evaluator.run(session)) log.add_evaluation(step(), *result);
  }

  void take_steps_up_to(int64_t last) {
    const int batch = blueprint.options().batch;
    for (evaluate_if_due(); step() < last && !signalled(); evaluate_if_due()) {
      const StepResult result = session.step(data.batch(position.epoch, position.sequence, batch));
      const double seconds = log.add_step(step(), position.epoch + 1, result);
      position.advance(batch, data.sequences());
      if (step() < last && !signalled()) checkpoints.after_step(position, seconds);
    }
  }

  // Returns whether the run has reached its end.
  bool advance() {
    const Settings& options = blueprint.options();
    std::optional<StopSignal> signal;
    if (saves_regularly(options)) signal.emplace();
    take_steps_up_to(std::min(total_steps, options.stop_after.value_or(total_steps)));
    if (step() == total_steps && !signalled()) {
      save_at_end();
      return true;
    }
    if (!options.no_save) checkpoints.save_now(position);
    if (signalled()) fail("a signal stopped the run after step {}; the same command resumes it", step());
    blueprint.notify()(fmt::format("Stopped after step {} of {}; without --stop-after {} the run goes on.", step(),
                                   total_steps, options.stop_after.value_or(0)));
    return false;
  }

  // The last checkpoint lets the run be extended. The model matters more, so a failure here does not end the run.
  void save_at_end() const {
    try {
      if (saves_regularly(blueprint.options())) checkpoints.save_now(position);
    } catch (const Error& error) {
      blueprint.notify()(fmt::format("warning: {}", error.what()));
    }
  }
};

// Frozen tensors have no master copy, so the export has them as they were trained with.
void warn_of_rounding(const Blueprint& blueprint, DType stored) {
  const DType working = blueprint.step().format().weights;
  if (blueprint.options().from_scratch || blueprint.options().no_save || working == DType::kFp32 || working == stored)
    return;
  if (std::ranges::all_of(blueprint.step().graph().parameters(), &Parameter::trainable)) return;
  blueprint.notify()(
      fmt::format("warning: frozen tensors are rounded from {0} to {1}, in the export too; --precision {0} "
                  "keeps them as they are",
                  name_of(stored), name_of(working)));
}

// A hub name, or a path that holds from any folder.
std::string base_model_name(const Settings& options) {
  std::error_code no_folder;
  const std::filesystem::path folder = std::filesystem::canonical(options.model, no_folder);
  return no_folder ? options.model : folder.string();
}

}  // namespace

void train(const Settings& given, World& world, const Notify& notify) {
  const Stopwatch since_launch;
  RunFolder folder(given.out);
  on_first_rank(world, [&] { folder.claim(); });
  Blueprint blueprint(given, Blueprint::Purpose::kRun, notify, &world);
  const Settings& options = blueprint.options();
  const Blueprint::Weights weights = blueprint.open_weights();
  Dataset data = blueprint.open_data();
  const Evaluator evaluator(blueprint, data);
  const RunSettings settings = run_settings(blueprint, data, *weights.source);
  require_ranks_agree(blueprint, settings, evaluator.data_name());
  bool finished = false;
  on_first_rank(world, [&] { finished = folder.holds_finished(settings, options); });
  if (on_any_rank(world, finished)) {
    return notify(fmt::format("This run has finished already; its model is {}.", folder.final_model().string()));
  }
  notify(fmt::format("Data: {}", data.describe()));
  warn_of_rounding(blueprint, weights.stored_type);
  RunStart start(blueprint, folder.checkpoints(), settings, data.sequences());
  require_same_on_ranks(world, "the start, from --out or --init-from,", start.origin());
  const int64_t steps = start.total_steps();
  Plan plan = blueprint.plan();
  notify(plan_summary(blueprint, plan));

  const std::vector<TensorInfo> tensors = blueprint.step().graph().tensors();
  const std::vector<TensorInfo> base = without_adapters(tensors);
  const DType export_type = options.export_dtype.value_or(weights.stored_type);
  on_first_rank(world, [&] {
    folder.clear_leftovers();
    if (!options.no_save) check_export(blueprint.model_folder(), folder.final_model(), base, export_type);
    check_disk_for_run(blueprint, plan, folder.checkpoints(), steps - start.step(), export_type);
    folder.create();
  });

  const std::unique_ptr<Session> session = blueprint.make_session(std::move(plan), steps);
  const DataPosition position = start.load(*session, *weights.source);
  on_first_rank(world, [&] {
    start.set_damaged_aside();
    folder.mark_unfinished();
  });
  notify(fmt::format("Ready after {}.", format_seconds(since_launch.seconds())));

  RunSettings recorded = with_length(settings, options, steps);
  if (options.lora_alpha) recorded["lora-base"] = base_model_name(options);  // For exports; a resume does not check it.
  Checkpointing checkpoints(blueprint, *session, folder, {.export_type = export_type, .settings = recorded}, steps);
  RunLog log(blueprint, folder, start.step(), steps);
  Run run{blueprint, data, evaluator, *session, log, checkpoints, steps, position};
  if (!run.advance() || options.no_save) return;
  const std::filesystem::path adapter = folder.path() / "adapter";
  read_on_first_rank(world, session->state(), Field::kWeight, [&](const TensorSource& trained) {
    const double alpha = options.lora_alpha.value_or(0);
    if (options.lora_alpha) export_adapter(adapter, tensors, trained, alpha, base_model_name(options));
    export_model(blueprint.model_folder(), folder.final_model(), base, *with_adapters_merged(trained, tensors, alpha),
                 export_type);
    folder.mark_finished(settings, options);
  });
  if (options.lora_alpha) notify(fmt::format("Wrote {}.", adapter.string()));
  notify(fmt::format("Wrote {}.", folder.final_model().string()));
}

}  // namespace spillway
