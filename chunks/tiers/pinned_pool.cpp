#include "chunks/tiers/pinned_pool.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/base/numeric.h"
#include "runtime/base/units.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

// Copies by pieces through pinned slots. The calling thread moves one piece between slot and pool while the link moves
// another, so unlike a plain stream this one must hold its thread until what it waits for is done.
class StagedStream final : public Stream {
 public:
  StagedStream(Backend& backend, const Topology& topology, const HostPages& pool)
      : pool_(pool),
        ring_(2 * kSlotBytes, topology),
        pin_(backend.pin(ring_.data(), ring_.bytes())),
        stream_(backend.make_stream()),
        moved_{backend.make_event(false), backend.make_event(false)} {}

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    const bool upload = std::less_equal<>()(pool_.data(), from) && std::less<>()(from, pool_.data() + pool_.bytes());
    const int64_t pieces = ceil_div(bytes, kSlotBytes);
    const auto length = [&](int64_t piece) { return std::min(kSlotBytes, bytes - piece * kSlotBytes); };
    for (int64_t piece = 0; piece <= pieces; ++piece) {
      if (piece < pieces) {
        if (upload) move(slot(piece), from + piece * kSlotBytes, length(piece));
        stream_->copy(upload ? to + piece * kSlotBytes : slot(piece), upload ? slot(piece) : from + piece * kSlotBytes,
                      length(piece));
        stream_->record(*moved_[piece % 2]);
      }
      if (piece == 0) continue;
      moved_[(piece - 1) % 2]->synchronize();
      if (!upload) move(to + (piece - 1) * kSlotBytes, slot(piece - 1), length(piece - 1));
    }
  }

  void record(Event& event) override { stream_->record(event); }
  void wait(Event& event) override { event.synchronize(); }
  void synchronize() override { stream_->synchronize(); }

 private:
  static constexpr int64_t kSlotBytes = 4 * kMiB;

  std::byte* slot(int64_t piece) const { return ring_.data() + piece % 2 * kSlotBytes; }

  static void move(std::byte* to, const std::byte* from, int64_t bytes) {
    parallel_blocks(bytes, kMiB,
                    [&](int64_t begin, int64_t end) { std::memcpy(to + begin, from + begin, end - begin); });
  }

  const HostPages& pool_;
  HostPages ring_;
  MemoryHold pin_;
  std::unique_ptr<Stream> stream_;
  std::array<std::unique_ptr<Event>, 2> moved_;
};

}  // namespace

PinnedPool::PinnedPool(Backend& backend, int64_t bytes, const Notify& notify)
    : backend_(backend),
      topology_(backend.device().pci_bus_id),
      pages_(bytes, topology_),
      pin_(backend.pin(pages_.data(), bytes)) {
  if (!pinned() && notify) {
    notify(
        fmt::format("warning: {} of host memory could not be pinned; copies go through a small staging ring, which "
                    "is slower. Raising `ulimit -l` may help",
                    format_bytes(bytes)));
  }
}

std::unique_ptr<Stream> PinnedPool::make_copy_stream() const {
  if (pinned()) return backend_.make_stream();
  return std::make_unique<StagedStream>(backend_, topology_, pages_);
}

}  // namespace spillway
