#pragma once

#include <string>

#include "optim/run/metrics.h"

namespace spillway {

// "step 12/300  loss 1.8342  norm 0.92  lr 2.0e-05  10,412 tokens/s  GPU 78.4 GiB  host 31.0 GiB  3m46s left"
class ProgressLine {
 public:
  ProgressLine(int64_t total_steps, bool on_gpu) : total_steps_(total_steps), on_gpu_(on_gpu) {}
  std::string after(const StepReport& report);

 private:
  int64_t total_steps_;
  bool on_gpu_;
  int64_t reports_ = 0;
  double usual_seconds_ = 0;
};

}  // namespace spillway
