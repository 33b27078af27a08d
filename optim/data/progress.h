#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "runtime/base/error.h"

namespace spillway::data {

// A bar with the time left, as lines that also read well in a log: one for each tenth of the work, or one a minute if
// that is slow, and none for work that takes only a moment.
class Progress {
 public:
  using Clock = std::chrono::steady_clock;

  Progress(std::string label, int64_t total, Notify notify, Clock::time_point start = Clock::now());
  void reach(int64_t done, Clock::time_point now = Clock::now());

 private:
  std::string label_;
  int64_t total_;
  Notify notify_;
  Clock::time_point start_;
  Clock::time_point shown_at_;
  double shown_share_ = 0;
};

}  // namespace spillway::data
