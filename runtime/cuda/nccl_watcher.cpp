#include "runtime/cuda/nccl_watcher.h"

#include <fmt/core.h>

#include <chrono>

namespace spillway {

NcclWatcher::NcclWatcher(Watchdog& watchdog, ncclComm_t nccl)
    : watchdog_(watchdog), nccl_(nccl), thread_([this](const std::stop_token& stop) { run(stop); }) {}

OwnedEvent NcclWatcher::mark(cudaStream_t stream) {
  OwnedEvent event;
  if (const std::lock_guard lock(mutex_); !spare_events_.empty()) {
    event = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  if (!event) event = create_event(cudaEventDisableTiming);
  check(cudaEventRecord(event.get(), stream), "cudaEventRecord");
  return event;
}

void NcclWatcher::watch(Call call) {
  const std::lock_guard lock(mutex_);
  calls_.push_back(std::move(call));
  changed_.notify_all();
}

void NcclWatcher::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return calls_.empty(); });
}

void NcclWatcher::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [&] { return !calls_.empty(); }) && !stop.stop_requested()) {
    Call& call = calls_.front();
    lock.unlock();
    await(call.begin, call.action, stop);
    {
      const Watchdog::Wait wait(watchdog_, call.action, call.peers);
      await(call.end, call.action, stop);
    }
    lock.lock();
    spare_events_.push_back(std::move(call.begin));
    spare_events_.push_back(std::move(call.end));
    calls_.pop_front();
    changed_.notify_all();
  }
}

// Only the watchdog depends on this, so it can be slow to notice.
void NcclWatcher::await(const OwnedEvent& event, const char* action, const std::stop_token& stop) {
  while (!stop.stop_requested() && cudaEventQuery(event.get()) == cudaErrorNotReady) {
    ncclResult_t state = ncclSuccess;
    ncclCommGetAsyncError(nccl_, &state);
    if (state != ncclSuccess && state != ncclInProgress) {
      watchdog_.report_failure(fmt::format("NCCL failed in {}: {}", action, ncclGetErrorString(state)));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace spillway
