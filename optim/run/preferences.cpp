#include "optim/run/preferences.h"

#include <algorithm>
#include <cmath>

namespace spillway {
namespace {

// -log(sigmoid(margin)), without overflow.
double loss_of(double margin) { return std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin))); }

Measure measure_of(std::span<const Sequence> pairs, std::span<const double> rewards) {
  Measure total;
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const double chosen = rewards[2 * pair];
    const double rejected = rewards[2 * pair + 1];
    int64_t targets = 0;
    for (const Row& row : pairs[pair])
      targets += std::ranges::count_if(row.labels.subspan(1), [](int32_t label) { return label != kIgnoredLabel; });
    total.add({loss_of(chosen - rejected),
               1,
               targets,
               {{"reward_margin", chosen - rejected},
                {"reward_accuracy", chosen > rejected ? 1 : 0},
                {"reward_chosen", chosen},
                {"reward_rejected", rejected}}});
  }
  return total;
}

}  // namespace

std::vector<double> Preferences::rewards(Session& session, std::span<const Sequence> pairs) const {
  std::vector<double> rewards = row_log_probabilities(session, pairs);
  for (size_t row = 0; row < rewards.size(); ++row)
    rewards[row] = beta_ * (rewards[row] - reference_.of(pairs[row / 2][row % 2]));
  return rewards;
}

Measure Preferences::measure(Session& session, std::span<const Sequence> pairs) const {
  return measure_of(pairs, rewards(session, pairs));
}

// The loss depends on a token only through its row's sum, so its gradient is that of a cross-entropy with one weight a
// row. There is no dropout, since the reference had none.
Objective::Step Preferences::step(Session& session, std::span<const Sequence> pairs) const {
  const std::vector<double> gains = rewards(session, pairs);
  std::vector<Sequence> weighted(pairs.begin(), pairs.end());
  std::vector<std::vector<float>> weights(gains.size());
  for (size_t row = 0; row < gains.size(); ++row) {
    const double margin = gains[row / 2 * 2] - gains[row / 2 * 2 + 1];
    // A pass that overflowed does so again, and the step is then skipped.
    const double weight = std::isnan(margin) ? beta_ : beta_ / (1 + std::exp(margin));
    Row& side = weighted[row / 2][row % 2];
    weights[row].assign(side.ids.size(), static_cast<float>(row % 2 == 0 ? weight : -weight));
    side.weights = weights[row];
  }
  const auto count = static_cast<double>(pairs.size());
  const PassResult pass = session.forward_backward(weighted, {.divisor = count, .balance_share = 1});
  Measure sums = measure_of(pairs, gains);
  for (auto& figure : sums.figures) figure.second /= count;
  return {{session.update(), sums.mean_loss(), pass.counts, pass.balance_loss}, std::move(sums.figures)};
}

}  // namespace spillway
