#include "optim/run/run_log.h"

#include <algorithm>
#include <cmath>

namespace spillway {

RunLog::RunLog(const Blueprint& blueprint, const RunFolder& folder, int64_t step, int64_t total_steps,
               Notify on_metrics)
    : notify_(blueprint.notify()),
      on_metrics_(on_metrics ? std::move(on_metrics) : [](const std::string&) {}),
      world_(blueprint.world()),
      has_perplexity_(blueprint.options().loss == LossKind::kCrossEntropy),
      memory_(blueprint),
      progress_(total_steps, blueprint.machine().has_gpu) {
  on_first_rank(world_, [&] {
    metrics_.emplace(folder.metrics(), step);
    if (!blueprint.options().no_save) events_.emplace(folder.tensorboard(), step == 0 ? 0 : step + 1);
  });
}

double RunLog::add_step(int64_t step, int64_t epoch, const Objective::Step& taken) {
  const StepResult& result = taken.result;
  const auto largest = [&](auto mine) { return std::ranges::max(all_gather_value(world_, mine)); };
  const StepReport report{step,
                          epoch,
                          result,
                          largest(since_line_.lap()),
                          largest(memory_.device_peak()),
                          largest(memory_.host_peak()),
                          taken.figures};
  const std::string line = metrics_ ? metrics_->add(report) : "";
  if (events_) {
    events_->add(step, {{"train/loss", result.loss},
                        {"train/grad_norm", result.gradient_norm},
                        {"train/lr", result.learning_rate},
                        {"train/loss_scale", result.loss_scale},
                        {"speed/step_seconds", report.seconds},
                        {"speed/tokens_per_second", static_cast<double>(result.counts.tokens) / report.seconds},
                        {"memory/device_peak_bytes", static_cast<double>(report.device_peak_bytes)},
                        {"memory/host_peak_bytes", static_cast<double>(report.host_peak_bytes)}});
    for (const auto& [name, value] : taken.figures) events_->add(step, {{"train/" + name, value}});
  }
  notify_(progress_.after(report));
  if (metrics_) on_metrics_(line);
  return report.seconds;
}

void RunLog::add_evaluation(int64_t step, const Measure& sums) {
  const double loss = sums.mean_loss();
  const double seconds = since_line_.lap();
  const std::string line = metrics_ ? metrics_->add_evaluation(step, sums, seconds) : "";
  std::string shown = fmt::format("step {}  eval loss {:.4f}", step, loss);
  if (has_perplexity_) shown += fmt::format("  perplexity {:.4g}", std::exp(loss));
  if (events_) events_->add(step, {{"eval/loss", loss}});
  for (const auto& [name, sum] : sums.figures) {
    const double mean = sum / static_cast<double>(sums.count);
    if (events_) events_->add(step, {{"eval/" + name, mean}});
    shown += fmt::format("  {} {:.3g}", name, mean);
  }
  notify_(shown);
  if (metrics_) on_metrics_(line);
}

}  // namespace spillway
