#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/host/host.h"
#include "runtime/kernels/backend.h"

namespace spillway {

// The sizes of the pieces in which a pool is pinned. Both are multiples of a page.
struct PinPieces {
  int64_t most = int64_t{64} << 30;  // Recent drivers refuse 512 GiB in one call, whatever is free.
  int64_t least = int64_t{64} << 20;
};

// Host memory of exactly the size asked for, near the GPU, and pinned as far as the system allows.
class PinnedPool {
 public:
  PinnedPool(Backend& backend, int64_t bytes, const Notify& notify, const PinPieces& pieces = {});

  std::byte* data() const { return pages_.data(); }
  int64_t pinned_bytes() const { return ends_.empty() ? 0 : ends_.back(); }  // From its start.
  const std::string& refusal() const { return refusal_; }                    // The system's reason for no more.

  // A stream for copies out of the pool or into it. It cuts them where pieces meet, since CUDA takes none that spans
  // two. What is not pinned passes through a small ring that is.
  std::unique_ptr<Stream> make_copy_stream() const;

 private:
  void pin_up_to(int64_t end, const PinPieces& pieces);

  Backend& backend_;
  Topology topology_;
  HostPages pages_;
  std::vector<MemoryHold> pins_;
  std::vector<int64_t> ends_;  // Of each pinned piece.
  std::string refusal_;
};

}  // namespace spillway
