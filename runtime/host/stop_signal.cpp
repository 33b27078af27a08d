#include "runtime/host/stop_signal.h"

#include <atomic>
#include <chrono>

namespace spillway {
namespace {

using Clock = std::chrono::steady_clock;

// timeout(1) and launchers pass one Ctrl-C on twice, to the process and to its group.
constexpr std::chrono::seconds kSamePress{1};

// When the first signal came. A handler takes no argument of ours, so this is all that it can reach.
std::atomic<Clock::time_point>& first_signal() {
  static constinit std::atomic<Clock::time_point> time{};
  return time;
}

void on_signal(int number) {
  Clock::time_point first{};
  if (first_signal().compare_exchange_strong(first, Clock::now())) return;
  if (number != SIGINT || Clock::now() - first < kSamePress) return;
  std::signal(SIGINT, SIG_DFL);
  std::raise(SIGINT);
}

void handle(int number, struct sigaction& earlier) {
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, &earlier);
}

}  // namespace

bool ignores_hangup() {
  struct sigaction action = {};
  sigaction(SIGHUP, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

StopSignal::StopSignal() {
  sigaction(SIGHUP, nullptr, &earlier_hangup_);
  if (!ignores_hangup()) handle(SIGHUP, earlier_hangup_);
  handle(SIGINT, earlier_interrupt_);
  handle(SIGTERM, earlier_terminate_);
}

StopSignal::~StopSignal() {
  sigaction(SIGINT, &earlier_interrupt_, nullptr);
  sigaction(SIGTERM, &earlier_terminate_, nullptr);
  sigaction(SIGHUP, &earlier_hangup_, nullptr);
  first_signal() = Clock::time_point{};
}

bool StopSignal::received() { return first_signal().load() != Clock::time_point{}; }

}  // namespace spillway
