#pragma once

#include <csignal>

namespace spillway {

// While it lives, SIGTERM and Ctrl-C only ask the run to stop after its step. A later Ctrl-C ends the process at once.
class StopSignal {
 public:
  StopSignal();
  ~StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;

  static bool received();

 private:
  struct sigaction earlier_interrupt_ = {};
  struct sigaction earlier_terminate_ = {};
};

}  // namespace spillway
