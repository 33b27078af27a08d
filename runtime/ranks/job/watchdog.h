#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace spillway {

// "rank 2", or "ranks 1, 3".
std::string name_ranks(std::span<const int> ranks);

// What the watchdogs of a job tell each other.
enum class Note : uint8_t {
  kAlive,     // To the next rank, every second.
  kRollCall,  // Asks for one of the next two.
  kWaiting,
  kBusy,
  kFinished,  // It waits for all to leave.
  kFailed,    // The same, with an exception, and not for long.
  kGone,      // It has failed and waits no more.
  kEnd,       // The job is over, and the user has been told why.
};

struct WatchdogLimits {
  double timeout_seconds = 0;  // For one wait.
  double silence_seconds = 0;  // For a rank that has stopped altogether.
};

// Decides when a job must end, and which rank is to blame. It knows no wire and no clock. Any thread may call it.
class Watchdog {
  struct Waiter {
    const char* action;
    std::vector<int> peers;
    double since;
  };

 public:
  using Send = std::function<void(int peer, Note)>;  // Called only from within hear(), advance() and leave().

  // While it lives, this rank is waiting for those peers.
  class Wait {
   public:
    Wait(Watchdog& watchdog, const char* action, std::vector<int> peers);
    ~Wait();
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

    void arrived(int peer);  // Once for each time that it was listed.

   private:
    Watchdog& watchdog_;
    std::list<Waiter>::iterator waiter_;
  };

  Watchdog(int rank, int size, WatchdogLimits limits, Send send);

  void hear(int peer, Note note);
  // Lets time pass. Returns the reason if the job must end.
  std::optional<std::string> advance(double seconds);

  // This rank has failed, and may never get as far as leaving.
  void report_failure(const std::string& reason);

  void leave(Note how);
  bool all_have_left() const;

 private:
  struct Peer {
    std::optional<Note> answer;
    std::optional<Note> farewell;
    double left_at = 0;
  };

  bool has_left(int peer) const;
  void tell_all(Note note);
  std::optional<std::string> check_failures();
  std::optional<std::string> check_pulse();
  std::optional<std::string> check_waits();
  std::string blame(const Waiter& waiter) const;

  int rank_;
  WatchdogLimits limits_;
  Send send_;
  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Waiter> waiters_;
  double now_ = 0;
  double pulse_sent_at_ = 0;
  double pulse_heard_at_ = 0;
  std::optional<double> roll_called_at_;
  std::optional<double> failed_at_;
  std::string failure_;
};

}  // namespace spillway
