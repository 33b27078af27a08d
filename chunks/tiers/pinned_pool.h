#pragma once

#include <memory>

#include "runtime/base/error.h"
#include "runtime/host/host.h"
#include "runtime/kernels/backend.h"

namespace spillway {

// Host memory of exactly the size asked for, near the GPU, and pinned if the system allows it.
class PinnedPool {
 public:
  PinnedPool(Backend& backend, int64_t bytes, const Notify& notify);

  std::byte* data() const { return pages_.data(); }
  bool pinned() const { return pin_ != nullptr; }

  // A stream for copies out of the pool or into it. Where the pool is not pinned, they pass through a small ring that
  // is.
  std::unique_ptr<Stream> make_copy_stream() const;

 private:
  Backend& backend_;
  Topology topology_;
  HostPages pages_;
  MemoryHold pin_;
};

}  // namespace spillway
