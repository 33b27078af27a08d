#pragma once

#include "optim/run/memory_meter.h"
#include "optim/run/prepared_run.h"
#include "placement/trace/tracer.h"

namespace spillway {

// Real steps that are run for their times alone. Nothing is saved. All ranks make the same calls.
class TimedRun {
 public:
  // The flags as a timed run reads them: without --data it takes random tokens, and --steps has this default.
  static Settings complete(Settings options, int64_t default_steps);

  // The blueprint and the data must outlive it.
  TimedRun(Blueprint& blueprint, const SourceModel::Weights& weights, const Dataset& data, Plan plan,
           ExecutorOptions executor = {});

  // Runs on until a step does all the work of a step, and gives the slowest rank's wall time. The first has no update
  // to finish, nor has one after a skipped step.
  double step();

  int64_t steps() const { return session_->progress().steps; }
  const Plan& plan() const { return session_->plan(); }
  Trace trace() const;  // Of the last step, if the executor is timed.
  Footprint peaks() { return {memory_.device_peak(), memory_.host_peak()}; }

 private:
  const Blueprint& blueprint_;
  const Dataset& data_;
  std::unique_ptr<Session> session_;
  MemoryMeter memory_;
  bool warm_ = false;
  double seconds_ = 0;
};

}  // namespace spillway
