#pragma once

#include <optional>

#include "optim/run/memory_meter.h"
#include "optim/run/metrics.h"
#include "optim/run/progress_line.h"
#include "optim/run/run_folder.h"
#include "optim/run/tensorboard.h"
#include "runtime/base/stopwatch.h"

namespace spillway {

// Reports each step and evaluation to metrics.jsonl, TensorBoard and the user. All ranks call it, and the first writes.
class RunLog {
 public:
  // What an earlier process logged after `step` is dropped, since those steps are taken again.
  RunLog(const Blueprint& blueprint, const RunFolder& folder, int64_t step, int64_t total_steps, Notify on_metrics);

  // Returns the seconds since the previous line.
  double add_step(int64_t step, int64_t epoch, const Objective::Step& taken);
  void add_evaluation(int64_t step, const Measure& sums);
  bool has_evaluation(int64_t step) const { return on_any_rank(world_, metrics_ && metrics_->has_evaluation(step)); }

 private:
  Notify notify_;
  Notify on_metrics_;
  World& world_;
  bool has_perplexity_;
  std::optional<MetricsLog> metrics_;
  std::optional<EventFile> events_;
  MemoryMeter memory_;
  ProgressLine progress_;
  Stopwatch since_line_;
};

}  // namespace spillway
