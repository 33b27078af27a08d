#include "optim/run/evaluation.h"

#include <algorithm>

namespace spillway {

Evaluator::Evaluator(const Blueprint& blueprint, const std::optional<Dataset>& data)
    : data_(data), every_(blueprint.options().eval_every) {
  if (every_ && !data_) {
    refuse("--eval-every {} has nothing to evaluate; add --eval-data FILE or --eval-split SHARE", *every_);
  }
  if (blueprint.options().keep_best && !data_) {
    refuse("--keep-best goes by the held-out loss; add --eval-data FILE or --eval-split SHARE");
  }
  if (data_) blueprint.notify()(fmt::format("Evaluation: {}", data_->describe()));
}

bool Evaluator::due_after(int64_t step, int64_t total_steps) const {
  constexpr int64_t kTimesARun = 10;
  return data_ && (step == total_steps || step % every_.value_or(ceil_div(total_steps, kTimesARun)) == 0);
}

std::optional<Measure> Evaluator::run(Session& session, const Objective& objective,
                                      const std::function<bool()>& stopped) const {
  if (!data_) return std::nullopt;
  const int batch = session.training_step().options().batch;
  Measure total;
  for (int64_t first = 0; first < data_->sequences(); first += batch) {
    if (stopped()) return std::nullopt;
    total.add(objective.measure(session, data_->batch(0, first, batch)));
  }
  return total;
}

}  // namespace spillway
