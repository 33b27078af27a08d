#include "runtime/ranks/mpi/transport.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/ranks/mpi/sign_in.h"

namespace spillway {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int kNoteTag = 0;
constexpr int kFirstChannelTag = 1;
constexpr int64_t kLongestPiece = 256 * kMiB;  // MPI counts bytes in an int.
constexpr double kDeadAfterSeconds = 20;
constexpr double kLingerSeconds = 3;  // A failed rank waits so long for the others to fail alike.
constexpr double kTickSeconds = 0.02;

// MPI reads a note after the call that sends it has returned.
constexpr std::array kNotes = {Note::kAlive,    Note::kRollCall, Note::kWaiting, Note::kBusy,
                               Note::kFinished, Note::kFailed,   Note::kGone,    Note::kEnd};

std::string error_text(int code) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  return text.data();
}

WatchdogLimits limits_for(const Launcher& launcher, double timeout) {
  return {timeout, launcher.notices_deaths ? timeout : std::min(timeout, kDeadAfterSeconds)};
}

// Sleeping for a share of the time waited so far adds little to a short wait, and costs little in a long one.
Seconds pause_after(double quiet_seconds) { return Seconds(std::clamp(quiet_seconds / 8, 20e-6, 2e-3)); }

}  // namespace

struct Transport::Batch {
  const char* action;
  int tag;
  std::span<const Message> sends;
  std::span<const Message> receives;
  Watchdog::Wait& wait;
  int64_t unfinished = 0;
  std::promise<void> done;
};

// The messages in flight.
class Transport::Requests {
 public:
  bool empty() const { return requests_.empty(); }

  void start(Batch& batch) {
    for (const Message& message : batch.receives) start(batch, message, true);
    for (const Message& message : batch.sends) start(batch, message, false);
  }

  // Whether any has finished.
  bool poll() {
    if (empty()) return false;
    indices_.resize(requests_.size());
    statuses_.resize(requests_.size());
    int count = 0;
    const int result =
        MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, indices_.data(), statuses_.data());
    if (result != MPI_SUCCESS && result != MPI_ERR_IN_STATUS) fail("MPI failed: {}", error_text(result));
    for (int i = 0; i < count; ++i) {
      finish(pieces_[indices_[i]], statuses_[i], result == MPI_SUCCESS ? result : statuses_[i].MPI_ERROR);
    }
    std::erase(requests_, MPI_REQUEST_NULL);
    std::erase_if(pieces_, [](const Piece& piece) { return piece.batch == nullptr; });
    return count > 0;
  }

 private:
  struct Piece {
    Batch* batch;
    int peer;
    int bytes;
    bool is_receive;
    bool is_last;
  };

  static void check(int result, const Piece& piece) {
    if (result == MPI_SUCCESS) return;
    fail("{} with rank {} failed: {}", piece.batch->action, piece.peer, error_text(result));
  }

  void start(Batch& batch, const Message& message, bool is_receive) {
    for (int64_t offset = 0; offset < message.bytes; offset += kLongestPiece) {
      const auto bytes = static_cast<int>(std::min(kLongestPiece, message.bytes - offset));
      const Piece& piece =
          pieces_.emplace_back(Piece{&batch, message.peer, bytes, is_receive, offset + bytes == message.bytes});
      MPI_Request* request = &requests_.emplace_back();
      std::byte* data = message.data + offset;
      check(is_receive ? MPI_Irecv(data, bytes, MPI_BYTE, message.peer, batch.tag, MPI_COMM_WORLD, request)
                       : MPI_Isend(data, bytes, MPI_BYTE, message.peer, batch.tag, MPI_COMM_WORLD, request),
            piece);
      ++batch.unfinished;
    }
  }

  static void finish(Piece& piece, const MPI_Status& status, int result) {
    check(result, piece);
    int bytes = piece.bytes;
    if (piece.is_receive) MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (bytes != piece.bytes) {
      fail("rank {} sent {} bytes in {}, not {}", piece.peer, bytes, piece.batch->action, piece.bytes);
    }
    Batch& batch = *std::exchange(piece.batch, nullptr);
    if (piece.is_last) batch.wait.arrived(piece.peer);
    // The caller destroys the batch as soon as it wakes.
    if (--batch.unfinished == 0) std::promise<void>(std::move(batch.done)).set_value();
  }

  std::vector<MPI_Request> requests_;
  std::vector<Piece> pieces_;
  std::vector<int> indices_;
  std::vector<MPI_Status> statuses_;
};

Transport::Transport(const Launcher& launcher, WorldOptions options)
    : launcher_(launcher),
      options_(std::move(options)),
      watchdog_(rank(), size(), limits_for(launcher, options_.timeout_seconds),
                [this](int peer, Note note) { send_note(peer, note); }) {
  int was_started = 0;
  MPI_Initialized(&was_started);
  if (was_started != 0) fail("MPI has already been started in this process, which can join a job only once");
  setenv("OMPI_MCA_mpi_yield_when_idle", "0", 0);  // The thread sleeps instead, which wakes sooner on a busy core.
  const SignIn sign_in(launcher);
  std::promise<int> started;
  std::future<int> joined = started.get_future();
  thread_ = std::async(std::launch::async, [this, started = std::move(started)]() mutable { run(started); });
  for (const Stopwatch clock; joined.wait_for(Seconds(0.25)) == std::future_status::timeout; sign_in.renew()) {
    if (clock.seconds() < options_.timeout_seconds) continue;
    tell(fmt::format("{} stalled in start-up: rank {} waited for the timeout of {:g} s", sign_in.name_the_absent(),
                     rank(), options_.timeout_seconds));
    std::_Exit(1);
  }
  if (const int found = joined.get(); found != size()) {
    refuse("the launcher started {} ranks, but MPI finds {}; use Open MPI's mpirun, or srun --mpi=pmix", size(), found);
  }
}

Transport::~Transport() {
  {
    const std::lock_guard lock(mutex_);
    farewell_ = std::uncaught_exceptions() > exceptions_at_start_ ? Note::kFailed : Note::kFinished;
  }
  wake_.notify_one();
  finalizing_.get_future().wait();
  if (thread_.wait_for(Seconds(kDeadAfterSeconds)) == std::future_status::timeout) {
    tell(fmt::format("a rank died or stalled while MPI was shutting down, which rank {} waited for", rank()));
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
  Batch batch{action, kFirstChannelTag + channel, sends, receives, wait};
  const std::future<void> done = batch.done.get_future();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(&batch);
  }
  wake_.notify_one();
  done.wait();
}

void Transport::run(std::promise<int>& started) {
  int provided = 0;
  int found = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_size(MPI_COMM_WORLD, &found);
  started.set_value(found);
  bool all_have_left = true;
  try {
    if (found == size()) all_have_left = serve();
  } catch (const std::exception& error) {
    end_job(fmt::format("rank {}: {}", rank(), error.what()));
  }
  finalizing_.set_value();
  if (all_have_left) MPI_Finalize();  // Otherwise it would wait for ranks that are waiting for this one.
}

// Returns when this rank leaves: true if all the others do too.
bool Transport::serve() {
  Requests requests;
  std::vector<Batch*> fresh;
  std::optional<Note> farewell;
  Stopwatch quiet;
  Stopwatch tick;
  Stopwatch leaving;
  for (;;) {
    for (Batch* batch : fresh) requests.start(*batch);
    if (requests.poll() || !fresh.empty()) quiet.lap();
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
    const Seconds pause = requests.empty() && !farewell ? Seconds(kTickSeconds) : pause_after(quiet.seconds());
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
  // A probe that finds nothing may bring in what the next one finds.
  for (int misses = 0; misses < 2;) {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, kNoteTag, MPI_COMM_WORLD, &found, &status);
    if (found == 0) {
      ++misses;
      continue;
    }
    Note note{};
    // It has arrived whole, so this does not wait.
    MPI_Recv(&note, 1, MPI_BYTE, status.MPI_SOURCE, kNoteTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (note == Note::kEnd) std::_Exit(1);
    watchdog_.hear(status.MPI_SOURCE, note);
  }
}

// A note that is lost is not an error: the watchdog is there to find out why.
void Transport::send_note(int peer, Note note) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (MPI_Isend(std::ranges::find(kNotes, note), 1, MPI_BYTE, peer, kNoteTag, MPI_COMM_WORLD, &request) ==
      MPI_SUCCESS) {
    MPI_Request_free(&request);
  }
}

void Transport::tell(const std::string& line) const {
  if (options_.on_end) return options_.on_end(line);
  if (options_.notify) options_.notify("error: " + line);
}

// No exception can do this: the callers' buffers are in MPI's hands, and their threads may be stuck in CUDA.
void Transport::end_job(const std::string& reason) {
  alarm(5);  // In case MPI itself is stuck.
  tell(reason);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) send_note(peer, Note::kEnd);
  }
  if (!launcher_.notices_deaths) MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);
}

}  // namespace spillway
