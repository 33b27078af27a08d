#pragma once

#include <filesystem>
#include <fstream>

#include "optim/run/objective.h"

namespace spillway {

struct StepReport {
  int64_t step = 0;
  int64_t epoch = 0;  // From 1, like the step.
  StepResult result;
  double seconds = 0;
  int64_t device_peak_bytes = 0;
  int64_t host_peak_bytes = 0;
  NamedFigures figures;
};

// metrics.jsonl: a line a step, flushed at once, with floats that read back exactly.
class MetricsLog {
 public:
  // Keeps the lines of the first `steps` steps that the file has already.
  MetricsLog(std::filesystem::path path, int64_t steps);

  // Both return the line.
  std::string add(const StepReport& report);
  std::string add_evaluation(int64_t step, const Measure& sums, double seconds);
  bool has_evaluation(int64_t step) const { return evaluated_ == step; }  // Of the latest step.

 private:
  void keep_steps(int64_t steps);
  std::string write(std::string line);

  int64_t evaluated_ = -1;
  std::filesystem::path path_;
  std::ofstream out_;
};

}  // namespace spillway
