#include "optim/run/loop.h"

#include "runtime/base/stopwatch.h"
#include "runtime/host/stop_signal.h"

namespace spillway {

bool Loop::signalled() const {
  return on_any_rank(blueprint.world(), StopSignal::received() || folder.stop_requested());
}

bool Loop::stopped() const {
  return on_any_rank(blueprint.world(), observer.wants_stop && observer.wants_stop()) || signalled();
}

void Loop::evaluate_if_due() const {
  if (!evaluator.due_after(step(), total_steps) || log.has_evaluation(step())) return;
  const std::optional<Measure> sums = evaluator.run(session, objective, [&] { return stopped(); });
  if (!sums) return;
  best.consider(session, sums->mean_loss());  // First, since a resume does not repeat an evaluation that was logged.
  log.add_evaluation(step(), *sums);
}

void Loop::take_step(bool is_last) {
  const int batch = *blueprint.options().batch;
  const Stopwatch watch;
  const Objective::Step taken =
      objective.step(session, data.batch(state.position.epoch, state.position.sequence, batch));
  pace.after_step(watch.seconds());
  health.after_step(taken.result, state);
  const double seconds = log.add_step(step(), state.position.epoch + 1, taken);
  state.position.advance(batch, data.sequences());
  if (is_last || stopped() || !checkpoints.is_due(seconds)) return;
  // A spike may pass, so the run goes on. But a checkpoint of it would push out a good one.
  if (const std::optional<std::string> reason = health.divergence(state)) {
    blueprint.notify()(
        fmt::format("warning: step {} is not saved, since the run may have diverged: {}", step(), *reason));
    return checkpoints.skip();
  }
  checkpoints.save_in_background(state);
}

std::string Loop::last_good_checkpoint() const {
  checkpoints.wait();
  const std::vector<int64_t> steps = folder.saved_steps();
  if (steps.empty()) return "Start again with a lower --lr and --overwrite";
  return fmt::format("Its last good checkpoint is {}; go on from there with a lower --lr and --allow-change lr{}",
                     folder.checkpoints().path_of(steps.front()).string(),
                     blueprint.options().overwrite ? ", and without --overwrite" : "");
}

std::string Loop::how_to_resume() const {
  const Settings& options = blueprint.options();
  if (options.no_save) return "under --no-save nothing was saved";
  std::string flags = options.overwrite ? "--overwrite" : "";
  if (step() >= options.stop_after.value_or(INT64_MAX))
    flags += fmt::format("{}--stop-after {}", flags.empty() ? "" : " and ", *options.stop_after);
  return flags.empty() ? "the same command resumes it" : fmt::format("without {} the run goes on", flags);
}

void Loop::require_health(bool at_end) const {
  if (step() == 0) return;
  const std::optional<std::string> stall = at_end ? health.stall() : std::nullopt;
  if (stall && session.progress().updates == 0)
    fail("nothing was trained: {}, and start again with --overwrite", *stall);
  const std::optional<std::string> divergence = health.divergence(state);
  if (!divergence && !stall) return;
  const std::string advice = last_good_checkpoint();
  try {
    if (saves_regularly(blueprint.options())) {
      blueprint.notify()(
          fmt::format("The state of step {} is kept as {}.", step(), checkpoints.save_diverged(state).string()));
    }
  } catch (const Error& error) {
    blueprint.notify()(fmt::format("warning: {}", error.what()));
  }
  fail("the run diverged by step {}: {}. {}", step(), divergence.value_or(stall.value_or("")), advice);
}

bool Loop::advance() {
  const Settings& options = blueprint.options();
  std::optional<StopSignal> signal;
  if (saves_regularly(options) && observer.handles_signals) signal.emplace();
  const int64_t last = std::min(total_steps, options.stop_after.value_or(total_steps));
  if (step() == 0) health.before_first_step(state);
  for (evaluate_if_due(); step() < last && !stopped(); evaluate_if_due()) take_step(step() + 1 == last);
  const bool ended = step() == total_steps && !stopped();
  require_health(ended);
  if (ended) {
    // The last checkpoint lets the run be extended. The model matters more, so a failure here does not end the run.
    try {
      if (saves_regularly(options)) checkpoints.save_now(state);
    } catch (const Error& error) {
      blueprint.notify()(fmt::format("warning: {}", error.what()));
    }
    return true;
  }
  if (!options.no_save) checkpoints.save_now(state);
  if (signalled()) fail("a signal stopped the run after step {}; {}", step(), how_to_resume());
  blueprint.notify()(fmt::format("Stopped after step {} of {}; {}.", step(), total_steps, how_to_resume()));
  return false;
}

}  // namespace spillway
