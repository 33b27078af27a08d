#pragma once

#include <filesystem>
#include <fstream>

#include "optim/trainer.h"

namespace spillway {

struct StepReport {
  int64_t step = 0;
  int64_t epoch = 0;  // From 1, like the step.
  StepResult result;
  double seconds = 0;
  int64_t device_peak_bytes = 0;
  int64_t host_peak_bytes = 0;
};

// metrics.jsonl: a line a step, flushed at once, with floats that read back exactly.
class MetricsLog {
 public:
  explicit MetricsLog(std::filesystem::path path);
  void add(const StepReport& report);

 private:
  std::filesystem::path path_;
  std::ofstream out_;
};

}  // namespace spillway
