#include "runtime/schedule/executor.h"

#include <algorithm>
#include <utility>

#include "runtime/base/stopwatch.h"
#include "runtime/io/spill_file.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/profiler_range.h"

namespace spillway {
namespace {

MicroBatch slice_of(MicroBatch batch, TokenSlice slice) {
  if (slice.most == 0) return batch;
  const auto within = [&](int64_t tokens) { return std::clamp<int64_t>(tokens - slice.first, 0, slice.most); };
  batch.filler_tokens = within(batch.tokens) - within(batch.tokens - batch.filler_tokens);
  batch.tokens = within(batch.tokens);
  batch.first_token += slice.first;
  batch.extent.tokens = slice.most;
  batch.row_starts = {};
  return batch;
}

}  // namespace

Executor::Executor(Backend& backend, Setup setup, ExecutorOptions options)
    : options_(options),
      bases_(setup.bases),
      communicators_(setup.communicators),
      disk_(setup.disk),
      host_spans_(setup.instructions),
      origin_(backend.make_event(true)) {
  streams_[kComputeStream] = backend.make_stream();
  streams_[kCollectiveStream] = backend.make_stream();
  if (communicators_[static_cast<int>(Group::kTensor)] != nullptr) streams_[kLayerStream] = backend.make_stream();
  for (size_t link = 0; link < kLinks.size(); ++link) streams_[kLinks[link].stream] = std::move(setup.links[link]);
  kernels_ = backend.make_kernels(*streams_[kComputeStream]);
  for (size_t i = 0; i < setup.instructions; ++i) {
    done_events_.push_back(backend.make_event(options.timed));
    if (options.timed) start_events_.push_back(backend.make_event(true));
  }
  constexpr size_t kMostOperands = 32;
  for (std::vector<Argument>& arguments : arguments_) arguments.reserve(kMostOperands);
  for (int stream = 0; stream < kStreams; ++stream) {
    if (stream != kHostStream && !streams_[stream] &&
        !(disk_ != nullptr && runs_on_host(static_cast<StreamId>(stream))))
      continue;
    threads_.emplace_back([this, stream] { serve(static_cast<StreamId>(stream)); });
  }
}

Executor::~Executor() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Executor::run(const Schedule& schedule, int section, Phases phases, std::span<const MicroBatch> batches,
                   const std::function<void()>& meanwhile) {
  if (options_.timed) {
    streams_[kComputeStream]->record(*origin_);
    origin_->synchronize();
    host_origin_ = seconds_now();
  }
  {
    const std::lock_guard lock(mutex_);
    job_ = {&schedule, schedule.section_starts[section], schedule.section_starts[section + 1], phases, batches};
    issued_.fill(-1);
    busy_ = static_cast<int>(threads_.size());
    ++jobs_;
  }
  changed_.notify_all();
  try {
    if (meanwhile) meanwhile();
  } catch (...) {
    report(std::current_exception());
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return busy_ == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Executor::report(std::exception_ptr error) {
  // Another stream may be in a collective that can now never finish, and then run() would not return.
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& failure) {
    for (Communicator* group : communicators_) {
      if (group != nullptr) group->report_failure(failure.what());
    }
  }
  const std::lock_guard lock(mutex_);
  if (!error_) error_ = std::move(error);
  changed_.notify_all();
}

void Executor::serve(StreamId stream) {
  for (int64_t served = 0;; ++served) {
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return closing_ || jobs_ > served; });
      if (closing_) return;
    }
    try {
      issue_all(stream);
      if (streams_[stream]) streams_[stream]->synchronize();
    } catch (...) {
      report(std::current_exception());
    }
    const std::lock_guard lock(mutex_);
    if (--busy_ == 0) changed_.notify_all();
  }
}

void Executor::issue_all(StreamId stream) {
  for (int i = job_.begin; i < job_.end; ++i) {
    const Instruction& instruction = job_.schedule->instructions[i];
    if (instruction.stream != stream) continue;
    // An instruction outside the phase still waits and records, since others may rely on the order that it makes.
    if (!await(stream, instruction)) return;
    if (options_.timed) mark(stream, *start_events_[i], host_spans_[i].start);
    if ((instruction.phases & job_.phases) != 0) launch(stream, instruction);
    if (instruction.records || options_.timed) mark(stream, *done_events_[i], host_spans_[i].end);
    if (!instruction.records) continue;
    {
      const std::lock_guard lock(mutex_);
      issued_[stream] = i;
    }
    changed_.notify_all();
  }
}

bool Executor::await_issue(int instruction) {
  const StreamId stream = job_.schedule->instructions[instruction].stream;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return error_ || issued_[stream] >= instruction; });
  return !error_;
}

bool Executor::await(StreamId stream, const Instruction& instruction) {
  if (instruction.follows >= 0 && !await_issue(instruction.follows)) return false;
  for (int other = 0; other < kStreams; ++other) {
    const int awaited = instruction.waits[other];
    if (awaited < 0) continue;
    if (!await_issue(awaited)) return false;
    if (runs_on_host(static_cast<StreamId>(other))) continue;
    if (runs_on_host(stream)) {
      done_events_[awaited]->synchronize();
    } else {
      streams_[stream]->wait(*done_events_[awaited]);
    }
  }
  return true;
}

void Executor::mark(StreamId stream, Event& event, double& host_time) {
  if (runs_on_host(stream)) {
    host_time = seconds_now() - host_origin_;
  } else {
    streams_[stream]->record(event);
  }
}

void Executor::copy(StreamId stream, const Instruction& instruction) {
  const ProfilerRange range(name_of(job_.schedule->program.buffers[instruction.buffer].kind));
  const auto on_host = [&](int64_t address) { return std::span(base(Space::kHost) + address, instruction.bytes); };
  if (stream == kDiskReadStream) return disk_->read(instruction.from, on_host(instruction.to));
  if (stream == kDiskWriteStream) return disk_->write(instruction.to, on_host(instruction.from));
  streams_[stream]->copy(base(instruction.to_space()) + instruction.to,
                         base(instruction.from_space()) + instruction.from, instruction.bytes);
}

void Executor::launch(StreamId stream, const Instruction& instruction) {
  if (instruction.is_copy()) return copy(stream, instruction);
  const Task& task = job_.schedule->program.tasks[instruction.task];
  const ProfilerRange range(task.op->name());
  // An update or a closing that runs alone has no micro-batch.
  const auto batch_in = [&](int slot) {
    return job_.batches.empty() ? MicroBatch{} : slice_of(job_.batches[slot], task.slice);
  };
  if (task.slice.first > 0 && batch_in(task.slot).tokens == 0) return;
  std::vector<Argument>& arguments = arguments_[stream];
  arguments.clear();
  const int64_t* address = &job_.schedule->addresses[instruction.first_address];
  for (const Operand& operand : task.operands) {
    std::byte* data = operand.buffer == kNoBuffer ? nullptr : base(task.site) + *address;
    ++address;
    const int64_t rows = operand.rows < 0 ? batch_in(operand.slot).tokens / -operand.rows : operand.rows;
    arguments.push_back({{data, operand.type, rows, operand.cols},
                         operand.access == Access::kUpdate,
                         operand.salt,
                         operand.access != Access::kRead});
    if (options_.poison && data != nullptr && operand.access == Access::kWrite && stream == kComputeStream) {
      kernels_->of<BasicKernels>().fill(data, operand.bytes, 0xff);
    }
  }
  std::span<std::byte> workspace;
  if (task.has_workspace) {
    workspace = {arguments.back().matrix.data, static_cast<size_t>(task.operands.back().bytes)};
    arguments.pop_back();
  }
  void* cuda_stream = stream == kHostStream ? nullptr : streams_[stream]->cuda_stream();
  task.op->run({*kernels_, cuda_stream, batch_in(task.slot), arguments, workspace, communicators_});
}

std::vector<Span> Executor::spans() const {
  std::vector<Span> spans;
  for (int i = job_.begin; i < job_.end; ++i) {
    const bool on_host = runs_on_host(job_.schedule->instructions[i].stream);
    spans.push_back(on_host
                        ? host_spans_[i]
                        : Span{start_events_[i]->seconds_since(*origin_), done_events_[i]->seconds_since(*origin_)});
  }
  return spans;
}

}  // namespace spillway
