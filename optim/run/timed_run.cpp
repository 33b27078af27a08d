#include "optim/run/timed_run.h"

#include <algorithm>

#include "runtime/base/stopwatch.h"

namespace spillway {

Settings TimedRun::complete(Settings options, int64_t default_steps) {
  options.random_data |= options.data.empty();
  options.steps = options.steps.value_or(default_steps);
  if (*options.steps < 2) {
    refuse("--steps {} is too few to time, since the first step only warms up; give 2 or more", *options.steps);
  }
  return options;
}

TimedRun::TimedRun(Blueprint& blueprint, const SourceModel::Weights& weights, const Dataset& data, Plan plan,
                   ExecutorOptions executor)
    : blueprint_(blueprint),
      data_(data),
      session_(blueprint.make_session(std::move(plan), blueprint.options().steps.value_or(1), executor)),
      memory_(blueprint) {
  session_->state().load(Field::kWeight, *weights.source);
}

double TimedRun::step() {
  const int batch = *blueprint_.options().batch;
  // An epoch's last step may be short, and so is left out.
  const int64_t steps_an_epoch = std::max<int64_t>(1, data_.sequences() / batch);
  for (bool whole = false; !whole;) {
    const int64_t step = steps();
    const std::vector<Sequence> sequences = data_.batch(step / steps_an_epoch, step % steps_an_epoch * batch, batch);
    blueprint_.world().all_gather("");  // So that all ranks' times start together.
    const Stopwatch watch;
    const bool skipped = session_->step(sequences).skipped;
    seconds_ = watch.seconds();
    memory_.device_peak();
    whole = std::exchange(warm_, !skipped);
  }
  return std::ranges::max(all_gather_value(blueprint_.world(), seconds_));
}

Trace TimedRun::trace() const {
  MeasuredStep measured{.seconds = seconds_};
  for (const SectionTimes& times : session_->last_times())
    measured.micro_batches.push_back({times.section, times.spans});
  return trace_step(plan(), measured);
}

}  // namespace spillway
