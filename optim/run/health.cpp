#include "optim/run/health.h"

#include <algorithm>
#include <cmath>

namespace spillway {
namespace {

constexpr int kMostSequences = 8;
constexpr int kSkipsThatStall = 3;

}  // namespace

// The limit is far above what a change of topic costs: more than twice the first loss, and at least half that of
// guessing. Both the run's first rows and its latest must be over it, so that no odd batch condemns a run.
std::optional<std::string> Health::divergence(const DataPosition& position, std::optional<double> first_loss) const {
  const double guessing = std::log(static_cast<double>(vocabulary_));
  const double limit = std::max(2 * first_loss.value_or(guessing) + 2, guessing / 2);
  const int count = std::min(kMostSequences, session_.training_step().options().batch);
  const int64_t end = position.sequence > 0 ? position.sequence : data_.sequences();
  const int64_t epoch = std::max<int64_t>(0, position.epoch - (position.sequence > 0 ? 0 : 1));
  double loss = 0;
  for (const DataPosition& start : {DataPosition{epoch, std::max<int64_t>(0, end - count)}, DataPosition{}}) {
    loss = objective_.measure(session_, data_.batch(start.epoch, start.sequence, count)).mean_loss();
    if (loss <= limit) return std::nullopt;
  }
  if (!std::isfinite(loss)) return "its loss is no longer finite";
  return fmt::format("the loss on its first rows {} {:.4g}",
                     first_loss ? fmt::format("rose from {:.4g} to", *first_loss) : "is now", loss);
}

std::optional<std::string> Health::stall() const {
  const Progress& progress = session_.progress();
  if (progress.updates == 0) {
    return fmt::format(
        "every step was skipped, since its gradient was not finite; {}",
        progress.loss_scale.dynamic ? "lower --loss-scale, or use --precision bf16" : "check the model and the data");
  }
  if (progress.loss_scale.skips_at_least < kSkipsThatStall) return std::nullopt;
  return fmt::format("the last {} steps were skipped, since their gradients were not finite; lower --lr",
                     progress.loss_scale.skips_at_least);
}

}  // namespace spillway
