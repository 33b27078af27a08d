#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime/kernels/backend.h"
#include "runtime/schedule/schedule.h"

namespace spillway {

class SpillFile;

struct ExecutorOptions {
  bool timed = false;   // Measures every instruction.
  bool poison = false;  // Fills outputs and workspaces with NaN before each task, to expose reads of dead memory.
};

// Replays schedules. Each stream has a thread that issues its instructions, and waits until a producer is issued (on
// the CPU: finished) before it waits on that producer's event. One thread for all would stall every stream behind a
// CPU update, and CUDA ignores a wait on an event that is not yet recorded.
class Executor {
 public:
  struct Setup {
    ByTier<std::byte*> bases{};
    ByLink<std::unique_ptr<Stream>> links;  // None for the disk's.
    size_t instructions = 0;                // Of the longest schedule that it will run.
    Communicators communicators{};
    SpillFile* disk = nullptr;
  };

  Executor(Backend& backend, Setup setup, ExecutorOptions options = {});
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // Runs one section, and `meanwhile` on the calling thread, and returns when all streams have drained. An error on any
  // stream stops the others and is thrown here.
  void run(const Schedule& schedule, int section, Phases phases, std::span<const MicroBatch> batches,
           const std::function<void()>& meanwhile = {});

  // The times of the last run, for each instruction of its section. Needs `timed`.
  std::vector<Span> spans() const;

 private:
  struct Job {
    const Schedule* schedule = nullptr;
    int begin = 0;
    int end = 0;
    Phases phases = kAllPhases;
    std::span<const MicroBatch> batches;
  };

  void serve(StreamId stream);
  void issue_all(StreamId stream);
  bool await_issue(int instruction);  // False after an error, like the next.
  bool await(StreamId stream, const Instruction& instruction);
  void copy(StreamId stream, const Instruction& instruction);
  void launch(StreamId stream, const Instruction& instruction);
  void mark(StreamId stream, Event& event, double& host_time);
  void report(std::exception_ptr error);
  std::byte* base(Space space) const { return bases_[static_cast<int>(space)]; }

  ExecutorOptions options_;
  ByTier<std::byte*> bases_;
  Communicators communicators_;
  SpillFile* disk_;
  // Those that run on the host have none. Without a tensor group, the layer stream has neither.
  std::array<std::unique_ptr<Stream>, kStreams> streams_;
  std::unique_ptr<Kernels> kernels_;
  std::array<std::vector<Argument>, kStreams> arguments_;
  std::vector<std::unique_ptr<Event>> done_events_;
  std::vector<std::unique_ptr<Event>> start_events_;
  std::vector<Span> host_spans_;
  std::unique_ptr<Event> origin_;
  double host_origin_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  Job job_;
  int64_t jobs_ = 0;
  int busy_ = 0;
  std::array<int, kStreams> issued_{};
  std::exception_ptr error_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace spillway
