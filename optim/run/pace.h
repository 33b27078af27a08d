#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/ranks/world.h"

namespace spillway {

// Says once that steps take much longer than planned, and why. All ranks make the same calls.
class PaceWatch {
 public:
  using Causes = std::function<std::vector<std::string>()>;  // What slows this rank's GPU now.

  // With a `planned_seconds` of 0 it never speaks.
  PaceWatch(World& world, double planned_seconds, Causes causes, Notify notify);

  void after_step(double seconds);

 private:
  World& world_;
  double planned_seconds_;
  Causes causes_;
  Notify notify_;
  int64_t steps_ = 0;
  int slow_steps_ = 0;  // In a row.
};

}  // namespace spillway
