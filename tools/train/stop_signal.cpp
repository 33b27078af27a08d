#include "tools/train/stop_signal.h"

#include <atomic>

namespace spillway {
namespace {

// A handler takes no argument of ours, so this is all that it can reach.
std::atomic<bool>& flag() {
  static constinit std::atomic<bool> received = false;
  return received;
}

void handle(int number, int flags, struct sigaction& earlier) {
  struct sigaction action = {};
  action.sa_handler = [](int /*number*/) { flag() = true; };
  action.sa_flags = SA_RESTART | flags;
  sigaction(number, &action, &earlier);
}

}  // namespace

StopSignal::StopSignal() {
  handle(SIGINT, static_cast<int>(SA_RESETHAND), earlier_interrupt_);
  handle(SIGTERM, 0, earlier_terminate_);  // Schedulers and launchers may each send one.
}

StopSignal::~StopSignal() {
  sigaction(SIGINT, &earlier_interrupt_, nullptr);
  sigaction(SIGTERM, &earlier_terminate_, nullptr);
  flag() = false;
}

bool StopSignal::received() { return flag(); }

}  // namespace spillway
