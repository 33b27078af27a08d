#include "optim/run/train.h"

#include "optim/run/loop.h"
#include "optim/run/plan_report.h"
#include "optim/run/preferences.h"
#include "optim/run/prepared_run.h"
#include "optim/run/run_memory.h"
#include "optim/run/run_results.h"
#include "optim/run/run_start.h"
#include "runtime/base/units.h"
#include "runtime/host/nvml.h"

namespace spillway {
namespace {

void note_short_run(const Blueprint& blueprint, const Dataset& data, int64_t steps) {
  constexpr int64_t kFewSteps = 2;
  const Settings& options = blueprint.options();
  if (steps > kFewSteps || options.steps) return;
  blueprint.notify()(fmt::format(
      "warning: this run has only {}, since the data fills {} and a step takes up to {}. To learn from so little, "
      "raise --epochs or --steps, or lower --batch",
      steps == 1 ? "one step" : "two steps",
      data.sequences() == 1 ? "one sequence" : fmt::format("{} sequences", data.sequences()), *options.batch));
}

// Loads the state that the run goes on from. Under DPO the first model scores every pair that has no score yet.
LoopState load_state(const PreparedRun& run, RunStart& start, Session& session, Reference& reference) {
  const Blueprint& blueprint = *run.blueprint;
  if (blueprint.options().loss != LossKind::kDpo) return start.load(session);
  const auto score = [&] {
    blueprint.notify()("Scoring the pairs with the first model.");
    reference.compute(session, run.data->training, blueprint.notify());
    if (run.data->evaluation) reference.compute(session, *run.data->evaluation, blueprint.notify());
  };
  if (start.resumed() == nullptr) {
    const LoopState state = start.load(session);
    score();
    return state;
  }
  reference.read(start.resumed()->folder());
  if (!reference.covers(run.data->training) || (run.data->evaluation && !reference.covers(*run.data->evaluation))) {
    start.load_first_model(session);
    score();
  }
  return start.load(session);
}

std::unique_ptr<Objective> objective_of(const Settings& options, const Reference& reference) {
  if (options.loss == LossKind::kDpo) return std::make_unique<Preferences>(reference, *options.dpo_beta);
  return std::make_unique<CrossEntropy>();
}

// Only a GPU's measured rates give times to hold a run to.
PaceWatch pace_watch(const Blueprint& blueprint, const Plan& plan) {
  constexpr double kWithScoringPass = 1.4;  // DPO runs a forward pass that the plan does not count.
  const double seconds = plan.step_seconds * (blueprint.options().loss == LossKind::kDpo ? kWithScoringPass : 1);
  const auto causes = [&blueprint] {
    const int ranks = blueprint.world().ranks_on_gpu();
    std::vector<std::string> found =
        causes_of_slowness(Nvml(blueprint.backend().device().pci_bus_id).condition(), ranks);
    if (ranks > 1) found.push_back(fmt::format("{} ranks share the GPU", ranks));
    return found;
  };
  return {blueprint.world(), blueprint.machine().has_gpu && blueprint.machine().probed ? seconds : 0, causes,
          blueprint.notify()};
}

}  // namespace

bool train(const Settings& given, World& world, const Notify& notify, const TrainObserver& observer) {
  const Stopwatch since_launch;
  if (given.overwrite && given.require_checkpoint) refuse("--overwrite starts afresh; leave out --require-checkpoint");
  if (given.keep_best && given.no_save) refuse("--keep-best writes a model; leave out it or --no-save");
  RunFolder folder(given.out, given.overwrite);
  on_first_rank(world, [&] { folder.claim(); });
  RunSettings earlier;
  fail_together(world, [&] { earlier = folder.earlier_settings(); });
  const PreparedRun run(with_earlier_choices(given, earlier), Blueprint::Purpose::kRun, notify, &world, earlier);
  Blueprint& blueprint = *run.blueprint;
  const Settings& options = blueprint.options();
  const Dataset& data = run.data->training;
  const SourceModel::Weights weights = blueprint.open_weights();
  const Evaluator evaluator(blueprint, run.data->evaluation);
  RunSettings settings = run_settings(blueprint, weights);
  settings["data"] = fmt::format("{} rows with fingerprint {}", data.stats().rows, data.fingerprint());
  require_ranks_agree(blueprint, settings, evaluator.data_name());
  fail_together(world, [&] { settings["init-from"] = start_identity(given, earlier, folder.has_ended()); });
  const RunSettings request = whole_request(settings, options);
  const ExportFolders results = results_of(blueprint, folder);
  bool finished = false;
  on_first_rank(world, [&] {
    finished = folder.holds_finished(request, !results.model.empty());
    if (finished && options.keep_best && !std::filesystem::exists(folder.best_record())) {
      refuse("this run has finished without --keep-best; leave it out, or start afresh with --overwrite");
    }
  });
  if (on_any_rank(world, finished)) {
    notify(fmt::format("This run has finished already; {}.", describe_results(folder)));
    return true;
  }
  notify(fmt::format("Data: {}", data.describe()));
  RunStart start(blueprint, weights, folder, settings, data.sequences());
  require_same_on_ranks(world, "the start, from --out or --init-from,", start.origin());
  on_first_rank(world, [&] { folder.require_own_results(request, options); });
  const int64_t steps = start.total_steps();
  Plan plan = blueprint.plan();
  notify(plan_summary(blueprint, plan));
  note_short_run(blueprint, data, steps);

  Exporter exporter(blueprint, weights);
  const auto check_results = [&] {
    if (options.no_save) return;
    exporter.check(results);
    exporter.check(BestModel::folders(options, folder));
  };
  on_first_rank(world, [&] {
    folder.clear_leftovers();
    if (!options.overwrite) check_results();
    check_disk_for_run(
        blueprint, plan, folder, steps - start.step(),
        exporter.bytes(results) + exporter.bytes(BestModel::folders(options, folder)) + exporter.held_bytes(),
        exporter.checkpoint_bytes());
    folder.create();
  });

  const std::unique_ptr<Session> session = blueprint.make_session(std::move(plan), steps);
  Reference reference;
  const LoopState state = load_state(run, start, *session, reference);
  on_first_rank(world, [&] {
    start.set_damaged_aside();
    folder.begin(request);
    if (options.overwrite) check_results();
    if (observer.on_start) observer.on_start(settings, start.step(), steps);
  });
  exporter.hold(start.loaded());
  notify(fmt::format("Ready after {}.", format_seconds(since_launch.seconds())));

  const auto with_choices = [&](RunSettings recorded) {
    recorded.merge(choices_to_keep(given, blueprint, earlier));
    return recorded;
  };
  const std::unique_ptr<Objective> objective = objective_of(options, reference);
  Health health(*session, data, blueprint.config().vocabulary);
  Checkpointing checkpoints(blueprint, *session, folder, exporter, reference,
                            with_choices(with_length(settings, options, steps)), steps);
  RunLog log(blueprint, folder, start.step(), steps, observer.on_metrics);
  PaceWatch pace = pace_watch(blueprint, session->plan());
  BestModel best(blueprint, exporter, folder,
                 evaluator.data_name() + (options.dpo_beta ? fmt::format(" at beta {}", *options.dpo_beta) : ""));
  if (!Loop{blueprint, folder, observer, data, *objective, evaluator, health, *session, log, pace, checkpoints, best,
            steps, state}
           .advance()) {
    return false;
  }
  if (options.no_save) return true;
  write_results(blueprint, exporter, *session, folder);
  on_first_rank(world, [&] { folder.mark_finished(with_choices(request), steps); });
  return true;
}

}  // namespace spillway
