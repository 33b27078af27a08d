#pragma once

#include <csignal>

namespace spillway {

// As under nohup.
bool ignores_hangup();

// While it lives, SIGTERM, Ctrl-C and a closed terminal only ask the run to stop after its step. A later Ctrl-C ends
// the process at once.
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
  struct sigaction earlier_hangup_ = {};
};

}  // namespace spillway
