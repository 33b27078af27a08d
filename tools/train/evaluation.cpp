#include "tools/train/evaluation.h"

#include <algorithm>

#include "tools/train/stop_signal.h"

namespace spillway {

Evaluator::Evaluator(const Job& job, Dataset& training) : every_(job.options().eval_every) {
  const RunOptions& options = job.options();
  if (options.eval_split && !options.eval_data.empty()) refuse("give either --eval-data or --eval-split, not both");
  if (options.eval_split) {
    data_ = training.hold_out(*options.eval_split, options.seed);
  } else if (!options.eval_data.empty()) {
    DataOptions in_order = job.data_options(options.eval_data);
    in_order.shuffle = false;
    data_ = Dataset::open(in_order, job.notify());
  } else if (every_) {
    refuse("--eval-every {} has nothing to evaluate; add --eval-data FILE or --eval-split SHARE", *every_);
  }
  if (data_) job.notify()(fmt::format("Evaluation: {}", data_->describe()));
}

bool Evaluator::due_after(int64_t step, int64_t total_steps) const {
  constexpr int64_t kTimesARun = 10;
  return data_ && (step == total_steps || step % every_.value_or(ceil_div(total_steps, kTimesARun)) == 0);
}

std::optional<Evaluation> Evaluator::run(Trainer& trainer) const {
  if (!data_) return std::nullopt;
  const int batch = trainer.training_step().options().batch;
  Evaluation total;
  for (int64_t first = 0; first < data_->sequences(); first += batch) {
    if (on_any_rank(trainer.world(), StopSignal::received())) return std::nullopt;
    const Evaluation part = trainer.evaluate(data_->batch(0, first, batch));
    total.summed_loss += part.summed_loss;
    total.targets += part.targets;
  }
  return total;
}

}  // namespace spillway
