#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <span>

#include "runtime/ranks/job/launcher.h"
#include "runtime/ranks/job/watchdog.h"
#include "runtime/ranks/wire/wire.h"
#include "runtime/ranks/world.h"

namespace spillway {

// Drives the wire from start to end, on one thread of its own. When the watchdog says so, it ends this process and the
// whole job.
class Transport {
 public:
  Transport(const Launcher& launcher, WorldOptions options);
  ~Transport();  // Waits for the other ranks; during an exception only briefly.
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  int size() const { return launcher_.size; }
  int rank() const { return launcher_.rank; }
  Watchdog& watchdog() { return watchdog_; }

  // Returns when all are done. The peers are other ranks of the world. Messages on one channel match in order, and
  // several threads may call at once on different channels.
  void exchange(const char* action, int channel, std::span<const Message> sends, std::span<const Message> receives);

 private:
  struct Batch;

  void run(std::promise<void>& started);
  bool serve();
  void hear_notes();
  void tell(const std::string& line) const;
  [[noreturn]] void end_job(const std::string& reason);

  Launcher launcher_;
  WorldOptions options_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::unique_ptr<Wire> wire_;
  Watchdog watchdog_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<Batch*> queue_;
  std::optional<Note> farewell_;
  std::promise<void> finalizing_;
  std::future<void> thread_;
};

}  // namespace spillway
