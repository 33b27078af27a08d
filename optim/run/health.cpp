#include "optim/run/health.h"

#include <algorithm>
#include <cmath>

namespace spillway {
namespace {

constexpr int kMostSequences = 8;
constexpr int kSkipsThatStall = 3;

}  // namespace

Health::Health(Session& session, const Dataset& data, int64_t vocabulary)
    : session_(session),
      data_(data),
      guessing_(std::log(static_cast<double>(vocabulary))),
      start_(session.progress()) {}

int Health::sequences() const { return std::min(kMostSequences, session_.training_step().options().batch); }

// Of a pair only the chosen side counts. DPO's own loss is 0 for a ruined model that happens to rank the pairs rightly.
double Health::loss_at(DataPosition position) const {
  std::vector<Sequence> rows = data_.batch(position.epoch, position.sequence, sequences());
  for (Sequence& sequence : rows) sequence.resize(data_.has_pairs() ? 1 : sequence.size());
  const PassResult pass = session_.forward(rows);
  return pass.loss / static_cast<double>(pass.counts.targets);
}

// Far above what a change of topic costs.
double Health::limit(const LoopState& state) const {
  return std::max(2 * state.first_loss.value_or(guessing_) + 2, guessing_ / 2);
}

void Health::before_first_step(LoopState& state) const {
  if (!data_.has_pairs()) return;
  if (const double loss = loss_at({}); std::isfinite(loss)) state.first_loss = loss;
}

void Health::after_step(const StepResult& result, LoopState& state) {
  if (data_.has_pairs() || !std::isfinite(result.loss)) return;
  if (session_.progress().steps == 1) state.first_loss = result.loss;
  if (result.loss > limit(state)) spike_ = std::max(spike_, result.loss);
}

// Both the run's latest rows and its first must look bad, so that no odd batch condemns a run. Weights that blew up
// often settle at guessing, so a run has recovered from a spike only below that, and near where it began.
std::optional<std::string> Health::divergence(const LoopState& state) {
  const double first = state.first_loss.value_or(guessing_);
  const double most = spike_ > 0 ? std::min(first + 1, 0.98 * guessing_) : limit(state);
  const auto guesses = [&](double loss) { return std::abs(loss - guessing_) < 1e-6 * guessing_; };
  const DataPosition& next = state.position;
  const int64_t end = next.sequence > 0 ? next.sequence : data_.sequences();
  const DataPosition latest{std::max<int64_t>(0, next.epoch - (next.sequence > 0 ? 0 : 1)),
                            std::max<int64_t>(0, end - sequences())};
  double loss = 0;
  for (const DataPosition& position : {latest, DataPosition{}}) {
    loss = loss_at(position);
    if (!(loss <= most) || (guesses(loss) && !guesses(first))) continue;
    spike_ = 0;
    return std::nullopt;
  }
  if (!std::isfinite(loss)) return "its loss is no longer finite";
  if (guesses(loss)) return "it finds every token equally likely";
  if (spike_ > 0) return fmt::format("its loss rose to {:.4g}, and is still {:.4g} on its first rows", spike_, loss);
  return fmt::format("the loss on its first rows {} {:.4g}",
                     state.first_loss ? fmt::format("rose from {:.4g} to", first) : "is now", loss);
}

std::optional<std::string> Health::stall() const {
  const Progress& now = session_.progress();
  if (now.updates == 0 || (now.updates == start_.updates && now.steps - start_.steps >= kSkipsThatStall)) {
    return fmt::format(
        "every step{} was skipped, since its gradient was not finite; {}",
        now.updates == 0 ? "" : fmt::format(" after step {}", start_.steps),
        now.loss_scale.dynamic ? "lower --loss-scale, or use --precision bf16" : "check the model and the data");
  }
  if (now.loss_scale.skips_at_least < kSkipsThatStall) return std::nullopt;
  return fmt::format("the last {} steps were skipped, since their gradients were not finite",
                     now.loss_scale.skips_at_least);
}

}  // namespace spillway
