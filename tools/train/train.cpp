#include "tools/train/train.h"

#include "models/hf/export.h"
#include "runtime/stopwatch.h"
#include "runtime/units.h"
#include "tools/job.h"
#include "tools/reports/plan_report.h"
#include "tools/train/memory_meter.h"
#include "tools/train/progress_line.h"

namespace spillway {
namespace {

int64_t total_steps(const RunOptions& options, int64_t steps_an_epoch) {
  if (options.steps && !options.epochs) return *options.steps;
  return std::min(options.steps.value_or(INT64_MAX), options.epochs.value_or(1) * steps_an_epoch);
}

}  // namespace

void train(const RunOptions& given, const Notify& notify) {
  const Stopwatch since_launch;
  if (given.out.empty()) refuse("--out is needed: the folder for the run's metrics and results");
  Job job(given, Job::Purpose::kRun, notify);
  const RunOptions& options = job.options();
  const Job::Weights weights = job.open_weights();
  const Dataset data = job.open_data();
  const int64_t steps_an_epoch = ceil_div<int64_t>(data.sequences(), options.batch);
  const int64_t steps = total_steps(options, steps_an_epoch);
  notify(fmt::format("Data: {}", data.describe()));
  Plan plan = job.plan();
  notify(plan_summary(job, plan));

  const std::vector<TensorInfo> tensors = job.step().graph().tensors();
  const DType export_type = options.export_dtype.value_or(weights.stored_type);
  if (!options.no_save) check_export(job.model_folder(), options.out / "final", tensors, export_type);
  std::error_code ignored;  // Opening the log reports it.
  std::filesystem::create_directories(options.out, ignored);
  MetricsLog metrics(options.out / "metrics.jsonl");

  const std::unique_ptr<Trainer> trainer = job.make_trainer(std::move(plan), steps);
  trainer->state().load(Field::kWeight, *weights.source);
  notify(fmt::format("Ready after {}.", format_seconds(since_launch.seconds())));

  MemoryMeter memory(job.backend());
  ProgressLine progress(steps, job.machine().has_gpu);
  Stopwatch since_line;
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t epoch = step / steps_an_epoch;
    const StepResult result = trainer->step(data.batch(epoch, step % steps_an_epoch * options.batch, options.batch));
    const StepReport report{step + 1, epoch + 1, result, since_line.lap(), memory.device_peak(), memory.host_peak()};
    metrics.add(report);
    notify(progress.after(report));
  }

  if (options.no_save) return;
  export_model(job.model_folder(), options.out / "final", tensors, FieldSource(trainer->state(), Field::kWeight),
               export_type);
  notify(fmt::format("Wrote {}.", (options.out / "final").string()));
}

}  // namespace spillway
