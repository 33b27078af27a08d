#pragma once

#include <nccl.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/cuda/check.h"
#include "runtime/ranks/job/watchdog.h"

namespace spillway {

// NCCL waits on the GPU, where the host cannot see it. This follows each call by an event on either side, and tells the
// watchdog while the stream is between them. It has its own thread since any CUDA call may block.
class NcclWatcher {
 public:
  struct Call {
    const char* action;
    std::vector<int> peers;
    OwnedEvent begin;
    OwnedEvent end;
  };

  NcclWatcher(Watchdog& watchdog, ncclComm_t nccl);

  OwnedEvent mark(cudaStream_t stream);
  void watch(Call call);
  void drain();  // Until every call has finished.

 private:
  void run(const std::stop_token& stop);
  void await(const OwnedEvent& event, const char* action, const std::stop_token& stop);

  Watchdog& watchdog_;
  ncclComm_t nccl_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Call> calls_;
  std::vector<OwnedEvent> spare_events_;
  std::jthread thread_;
};

}  // namespace spillway
