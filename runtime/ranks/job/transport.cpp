#include "runtime/ranks/job/transport.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "runtime/base/stopwatch.h"

namespace spillway {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double kDeadAfterSeconds = 20;
constexpr double kLingerSeconds = 3;  // A failed rank waits so long for the others to fail alike.
constexpr double kTickSeconds = 0.02;

WatchdogLimits limits_for(const Launcher& launcher, double timeout) {
  return {timeout, launcher.notices_deaths ? timeout : std::min(timeout, kDeadAfterSeconds)};
}

// Sleeping for a share of the time waited so far adds little to a short wait, and costs little in a long one.
Seconds pause_after(double quiet_seconds) { return Seconds(std::clamp(quiet_seconds / 8, 20e-6, 2e-3)); }

}  // namespace

struct Transport::Batch {
  const char* action;
  int channel;
  std::span<const Message> sends;
  std::span<const Message> receives;
  Watchdog::Wait& wait;
  int64_t unfinished = 0;
  std::promise<void> done;

  void start(Wire& wire) {
    for (const Message& message : receives) start(wire, message, true);
    for (const Message& message : sends) start(wire, message, false);
  }

  void start(Wire& wire, const Message& message, bool is_receive) {
    if (message.bytes == 0) return;
    ++unfinished;
    wire.start({action, channel, message, is_receive, [this, peer = message.peer] {
                  wait.arrived(peer);
                  // The caller destroys the batch as soon as it wakes.
                  if (--unfinished == 0) std::promise<void>(std::move(done)).set_value();
                }});
  }
};

Transport::Transport(const Launcher& launcher, WorldOptions options)
    : launcher_(launcher),
      options_(std::move(options)),
      wire_(launcher.job_folder.empty() ? make_mpi_wire(launcher) : make_socket_wire(launcher)),
      watchdog_(rank(), size(), limits_for(launcher, options_.timeout_seconds),
                [this](int peer, Note note) { wire_->send_note(peer, note); }) {
  std::promise<void> started;
  std::future<void> joined = started.get_future();
  thread_ = std::async(std::launch::async, [this, started = std::move(started)]() mutable { run(started); });
  for (const Stopwatch clock; joined.wait_for(Seconds(0.25)) == std::future_status::timeout;) {
    const std::string absent = wire_->name_the_absent();
    if (clock.seconds() < options_.timeout_seconds) continue;
    tell(fmt::format("{} stalled in start-up: rank {} waited for the timeout of {:g} s", absent, rank(),
                     options_.timeout_seconds));
    std::_Exit(1);
  }
  joined.get();
}

Transport::~Transport() {
  {
    const std::lock_guard lock(mutex_);
    farewell_ = std::uncaught_exceptions() > exceptions_at_start_ ? Note::kFailed : Note::kFinished;
  }
  wake_.notify_one();
  finalizing_.get_future().wait();
  if (thread_.wait_for(Seconds(kDeadAfterSeconds)) == std::future_status::timeout) {
    tell(fmt::format("a rank died or stalled while the job was shutting down, which rank {} waited for", rank()));
    std::_Exit(1);
  }
}

void Transport::exchange(const char* action, int channel, std::span<const Message> sends,
                         std::span<const Message> receives) {
  std::vector<int> peers;
  for (const std::span<const Message> messages : {sends, receives}) {
    for (const Message& message : messages) {
      if (message.bytes > 0) peers.push_back(message.peer);
    }
  }
  if (peers.empty()) return;
  Watchdog::Wait wait(watchdog_, action, std::move(peers));
  Batch batch{action, channel, sends, receives, wait};
  const std::future<void> done = batch.done.get_future();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(&batch);
  }
  wake_.notify_one();
  done.wait();
}

void Transport::run(std::promise<void>& started) {
  try {
    wire_->join();
  } catch (const Error&) {
    return started.set_exception(std::current_exception());
  }
  started.set_value();
  bool all_have_left = false;
  try {
    all_have_left = serve();
  } catch (const std::exception& error) {
    end_job(fmt::format("rank {}: {}", rank(), error.what()));
  }
  finalizing_.set_value();
  if (all_have_left) wire_->leave();  // Otherwise it might wait for ranks that are waiting for this one.
}

// Returns when this rank leaves: true if all the others do too.
bool Transport::serve() {
  std::vector<Batch*> fresh;
  std::optional<Note> farewell;
  Stopwatch quiet;
  Stopwatch tick;
  Stopwatch leaving;
  for (;;) {
    for (Batch* batch : fresh) batch->start(*wire_);
    if (wire_->advance() || !fresh.empty()) quiet.lap();
    fresh.clear();
    if (farewell || tick.seconds() >= kTickSeconds) {
      hear_notes();
      if (farewell && watchdog_.all_have_left()) return true;
      // A job that was suspended as a whole has not stalled.
      if (const auto reason = watchdog_.advance(std::min(tick.lap(), 1.0))) end_job(*reason);
    }
    if (farewell == Note::kFailed && leaving.seconds() > kLingerSeconds) {
      watchdog_.leave(Note::kGone);
      hear_notes();
      return false;
    }
    const Seconds pause = wire_->is_idle() && !farewell ? Seconds(kTickSeconds) : pause_after(quiet.seconds());
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, pause, [&] { return !queue_.empty() || farewell_ != farewell; });
    fresh.swap(queue_);
    if (farewell_ && !farewell) {
      farewell = farewell_;
      leaving.lap();
      watchdog_.leave(*farewell);
    }
  }
}

void Transport::hear_notes() {
  while (const std::optional<HeardNote> heard = wire_->hear_note()) {
    if (heard->note == Note::kEnd) std::_Exit(1);
    watchdog_.hear(heard->peer, heard->note);
  }
}

void Transport::tell(const std::string& line) const {
  if (options_.on_end) return options_.on_end(line);
  if (options_.notify) options_.notify("error: " + line);
}

// No exception can do this: the callers' buffers are in the wire's hands, and their threads may be stuck in CUDA.
void Transport::end_job(const std::string& reason) {
  alarm(5);  // In case the wire itself is stuck.
  tell(reason);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) wire_->send_note(peer, Note::kEnd);
  }
  if (!launcher_.notices_deaths) wire_->abort();
  std::_Exit(1);
}

}  // namespace spillway
