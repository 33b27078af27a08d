#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "runtime/base/dtype.h"

namespace spillway {

struct Message {
  int peer = 0;  // Its rank in the group. It may be this rank.
  std::byte* data = nullptr;
  int64_t bytes = 0;  // May be 0, if the peer's is too.
};

// Collectives among one group of ranks, over device memory. With a CUDA stream a call is ordered on that stream. With a
// null one it is done when it returns. One thread at a time uses a communicator, but different ones run at once.
// Every rank of the group gets the same bits, and the same on every run.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int size() const = 0;
  virtual int rank() const = 0;

  // Sums. `from` may be `to`.
  virtual void all_reduce(const std::byte* from, std::byte* to, DType type, int64_t count, void* cuda_stream) = 0;
  // `from` has size() runs of `count` elements. Rank r gets the sum of everyone's run r.
  virtual void reduce_scatter(const std::byte* from, std::byte* to, DType type, int64_t count, void* cuda_stream) = 0;
  // `to` gets everyone's `bytes`, in rank order.
  virtual void all_gather(const std::byte* from, std::byte* to, int64_t bytes, void* cuda_stream) = 0;
  // All the messages at once, so that their order cannot deadlock. Those between one pair of ranks match in order.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives, void* cuda_stream) = 0;

  // What this rank has sent to others so far. For NCCL's collectives, what a ring sends.
  virtual int64_t bytes_sent() const = 0;

  // For a thread that fails while others of its rank may be inside a call, which would then never return. Unless the
  // world is destroyed within a few seconds, the job ends with this reason. Any thread may call it at any time.
  virtual void report_failure(const std::string& /*reason*/) {}
};

}  // namespace spillway
