#pragma once

#include <chrono>

namespace spillway {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Stopwatch {
 public:
  double seconds() const { return seconds_now() - start_; }

  // The seconds so far, and a fresh start.
  double lap() {
    const double elapsed = seconds();
    start_ += elapsed;
    return elapsed;
  }

 private:
  double start_ = seconds_now();
};

}  // namespace spillway
