#include "chunks/tiers/pinned_pool.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "runtime/base/numeric.h"
#include "runtime/base/units.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

// Two pinned slots. The calling thread moves one piece between slot and pool while the link moves another.
class StagingRing {
 public:
  StagingRing(Backend& backend, const Topology& topology)
      : ring_(2 * kSlotBytes, topology), moved_{backend.make_event(false), backend.make_event(false)} {
    try {
      pin_ = backend.pin(ring_.data(), ring_.bytes());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the pool has warned, and CUDA then stages them itself.
    }
  }

  // It is done when it returns.
  void copy(Stream& stream, std::byte* to, const std::byte* from, int64_t bytes, bool upload) {
    stream.synchronize();  // This thread touches the pool itself, so what the stream waits for must have happened.
    const int64_t pieces = ceil_div(bytes, kSlotBytes);
    const auto length = [&](int64_t piece) { return std::min(kSlotBytes, bytes - piece * kSlotBytes); };
    for (int64_t piece = 0; piece <= pieces; ++piece) {
      if (piece < pieces) {
        if (upload) move(slot(piece), from + piece * kSlotBytes, length(piece));
        stream.copy(upload ? to + piece * kSlotBytes : slot(piece), upload ? slot(piece) : from + piece * kSlotBytes,
                    length(piece));
        stream.record(*moved_[piece % 2]);
      }
      if (piece == 0) continue;
      moved_[(piece - 1) % 2]->synchronize();
      if (!upload) move(to + (piece - 1) * kSlotBytes, slot(piece - 1), length(piece - 1));
    }
  }

 private:
  static constexpr int64_t kSlotBytes = 4 * kMiB;

  std::byte* slot(int64_t piece) const { return ring_.data() + piece % 2 * kSlotBytes; }

  static void move(std::byte* to, const std::byte* from, int64_t bytes) {
    parallel_blocks(bytes, kMiB,
                    [&](int64_t begin, int64_t end) { std::memcpy(to + begin, from + begin, end - begin); });
  }

  HostPages ring_;
  MemoryHold pin_;
  std::array<std::unique_ptr<Event>, 2> moved_;
};

class PiecewiseStream final : public Stream {
 public:
  PiecewiseStream(Backend& backend, const Topology& topology, const HostPages& pool, std::span<const int64_t> ends)
      : pool_(pool), ends_(ends), stream_(backend.make_stream()) {
    if (ends.empty() || ends.back() < pool.bytes()) ring_.emplace(backend, topology);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    const bool upload = std::less_equal<>()(pool_.data(), from) && std::less<>()(from, pool_.data() + pool_.bytes());
    const int64_t start = (upload ? from : to) - pool_.data();
    int64_t done = 0;
    for (auto end = std::ranges::upper_bound(ends_, start); end != ends_.end() && done < bytes; ++end) {
      const int64_t length = std::min(bytes, *end - start) - done;
      stream_->copy(to + done, from + done, length);
      done += length;
    }
    if (done < bytes) ring_.value().copy(*stream_, to + done, from + done, bytes - done, upload);
  }

  void record(Event& event) override { stream_->record(event); }
  void wait(Event& event) override { stream_->wait(event); }
  void synchronize() override { stream_->synchronize(); }

 private:
  const HostPages& pool_;
  std::span<const int64_t> ends_;
  std::unique_ptr<Stream> stream_;
  std::optional<StagingRing> ring_;
};

}  // namespace

PinnedPool::PinnedPool(Backend& backend, int64_t bytes, const Notify& notify, const PinPieces& pieces)
    : backend_(backend), topology_(backend.device().pci_bus_id), pages_(bytes, topology_) {
  pin_up_to(bytes, pieces);
  if (pinned_bytes() == bytes) {
    refusal_.clear();
    return;
  }
  // The system has no more to give, and the staging rings and CUDA's libraries have yet to pin theirs.
  const int64_t kept = std::max<int64_t>(pinned_bytes() - 4 * pieces.least, 0);
  for (; pinned_bytes() > kept; ends_.pop_back()) pins_.pop_back();
  pin_up_to(kept, pieces);
  if (!notify) return;
  notify(
      fmt::format("warning: {} of {} of host memory could not be pinned ({}), so copies of that part go through a "
                  "small staging ring, which is slower. Raising `ulimit -l`, or WSL's memory, may help",
                  format_bytes(bytes - pinned_bytes()), format_bytes(bytes), refusal_));
}

// After a refusal it goes on with pieces of half that size.
void PinnedPool::pin_up_to(int64_t end, const PinPieces& pieces) {
  for (int64_t size = pieces.most; size > 0 && pinned_bytes() < end;) {
    const int64_t length = std::min(size, end - pinned_bytes());
    try {
      pins_.push_back(backend_.pin(data() + pinned_bytes(), length));
      ends_.push_back(pinned_bytes() + length);
    } catch (const Error& error) {
      refusal_ = error.what();
      size = ceil_div(length, pieces.least) / 2 * pieces.least;
    }
  }
}

std::unique_ptr<Stream> PinnedPool::make_copy_stream() const {
  if (ends_.size() <= 1 && pinned_bytes() == pages_.bytes()) return backend_.make_stream();
  return std::make_unique<PiecewiseStream>(backend_, topology_, pages_, ends_);
}

}  // namespace spillway
