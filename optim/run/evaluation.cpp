#include "optim/run/evaluation.h"

#include <algorithm>

#include "runtime/host/stop_signal.h"

namespace spillway {

Evaluator::Evaluator(const Blueprint& blueprint, const std::optional<Dataset>& data)
    : data_(data), every_(blueprint.options().eval_every) {
  if (every_ && !data_) {
    refuse("--eval-every {} has nothing to evaluate; add --eval-data FILE or --eval-split SHARE", *every_);
  }
  if (data_) blueprint.notify()(fmt::format("Evaluation: {}", data_->describe()));
}

bool Evaluator::due_after(int64_t step, int64_t total_steps) const {
  constexpr int64_t kTimesARun = 10;
  return data_ && (step == total_steps || step % every_.value_or(ceil_div(total_steps, kTimesARun)) == 0);
}

std::optional<Evaluation> Evaluator::run(Session& session) const {
  if (!data_) return std::nullopt;
  const int batch = session.training_step().options().batch;
  Evaluation total;
  for (int64_t first = 0; first < data_->sequences(); first += batch) {
    if (on_any_rank(session.world(), StopSignal::received())) return std::nullopt;
    const PassResult part = session.forward(data_->batch(0, first, batch));
    total.summed_loss += part.loss;
    total.targets += part.counts.targets;
  }
  return total;
}

}  // namespace spillway
