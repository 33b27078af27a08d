#include "optim/run/train.h"

#include "optim/run/checkpointing.h"
#include "optim/run/evaluation.h"
#include "optim/run/plan_report.h"
#include "optim/run/prepared_run.h"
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
    const int batch = *blueprint.options().batch;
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

}  // namespace

void train(const Settings& given, World& world, const Notify& notify) {
  const Stopwatch since_launch;
  RunFolder folder(given.out);
  on_first_rank(world, [&] { folder.claim(); });
  const PreparedRun prepared(given, Blueprint::Purpose::kRun, notify, &world);
  Blueprint& blueprint = *prepared.blueprint;
  const Settings& options = blueprint.options();
  const SourceModel::Weights weights = blueprint.open_weights();
  const Dataset& data = prepared.data->training;
  const Evaluator evaluator(blueprint, prepared.data->evaluation);
  const RunSettings settings = run_settings(blueprint, data, weights);
  require_ranks_agree(blueprint, settings, evaluator.data_name());
  bool finished = false;
  on_first_rank(world, [&] { finished = folder.holds_finished(settings, options); });
  if (on_any_rank(world, finished)) {
    return notify(fmt::format("This run has finished already; its model is {}.", folder.final_model().string()));
  }
  notify(fmt::format("Data: {}", data.describe()));
  RunStart start(blueprint, folder.checkpoints(), settings, data.sequences());
  require_same_on_ranks(world, "the start, from --out or --init-from,", start.origin());
  const int64_t steps = start.total_steps();
  Plan plan = blueprint.plan();
  notify(plan_summary(blueprint, plan));

  const Exporter exporter(blueprint, weights);
  const ExportFolders results{folder.final_model(), folder.path() / "adapter"};
  on_first_rank(world, [&] {
    folder.clear_leftovers();
    if (!options.no_save) exporter.check(results);
    check_disk_for_run(blueprint, plan, folder.checkpoints(), steps - start.step(), exporter.bytes());
    folder.create();
  });

  const std::unique_ptr<Session> session = blueprint.make_session(std::move(plan), steps);
  const DataPosition position = start.load(*session, *weights.source);
  on_first_rank(world, [&] {
    start.set_damaged_aside();
    folder.mark_unfinished();
  });
  notify(fmt::format("Ready after {}.", format_seconds(since_launch.seconds())));

  Checkpointing checkpoints(blueprint, *session, folder, exporter, with_length(settings, options, steps), steps);
  RunLog log(blueprint, folder, start.step(), steps);
  Run run{blueprint, data, evaluator, *session, log, checkpoints, steps, position};
  if (!run.advance() || options.no_save) return;
  exporter.write(*session, results);
  on_first_rank(world, [&] { folder.mark_finished(settings, options); });
}

}  // namespace spillway
