#include "optim/run/run_log.h"

#include <algorithm>
#include <cmath>

namespace spillway {

RunLog::RunLog(const Blueprint& blueprint, const RunFolder& folder, int64_t step, int64_t total_steps)
    : notify_(blueprint.notify()),
      world_(blueprint.world()),
      memory_(blueprint.backend()),
      progress_(total_steps, blueprint.machine().has_gpu) {
  on_first_rank(world_, [&] {
    metrics_.emplace(folder.metrics(), step);
    if (!blueprint.options().no_save) events_.emplace(folder.tensorboard(), step == 0 ? 0 : step + 1);
  });
}

double RunLog::add_step(int64_t step, int64_t epoch, const StepResult& result) {
  const auto largest = [&](auto mine) { return std::ranges::max(all_gather_value(world_, mine)); };
  const StepReport report{
      step, epoch, result, largest(since_line_.lap()), largest(memory_.device_peak()), largest(memory_.host_peak())};
  if (metrics_) metrics_->add(report);
  if (events_) {
    events_->add(step, {{"train/loss", result.loss},
                        {"train/grad_norm", result.gradient_norm},
                        {"train/lr", result.learning_rate},
                        {"train/loss_scale", result.loss_scale},
                        {"speed/step_seconds", report.seconds},
                        {"speed/tokens_per_second", static_cast<double>(result.counts.tokens) / report.seconds},
                        {"memory/device_peak_bytes", static_cast<double>(report.device_peak_bytes)},
                        {"memory/host_peak_bytes", static_cast<double>(report.host_peak_bytes)}});
  }
  notify_(progress_.after(report));
  return report.seconds;
}

void RunLog::add_evaluation(int64_t step, const Evaluation& evaluation) {
  const double loss = evaluation.summed_loss / static_cast<double>(evaluation.targets);
  const double seconds = since_line_.lap();
  if (metrics_) metrics_->add_evaluation(step, loss, evaluation.targets, seconds);
  if (events_) events_->add(step, {{"eval/loss", loss}});
  notify_(fmt::format("step {}  eval loss {:.4f}  perplexity {:.4g}", step, loss, std::exp(loss)));
}

}  // namespace spillway
