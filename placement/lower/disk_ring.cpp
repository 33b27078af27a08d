// The pieces take the ring's slots in the program's order, and their events follow from those addresses like any
// others. So a read runs ahead of its upload, and a write behind its download, by as much as the ring holds.

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "placement/lower/lowering.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// Larger pieces take more memory, and smaller ones more instructions: 16 MiB for 16 GiB on the disk, and 128 MiB for
// 1 TiB. Every program over one placement gets the same.
int64_t piece_bytes(const Program& program) {
  double on_disk = 0;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.home == Space::kDisk) on_disk += static_cast<double>(buffer.bytes);
  }
  const auto balanced = static_cast<uint64_t>(std::sqrt(on_disk * 24 * kKiB));
  return std::clamp(static_cast<int64_t>(std::bit_floor(balanced)), 16 * kKiB, 128 * kMiB);
}

}  // namespace

void pass_through_ring(Lowered& lowered, int prefetch) {
  const auto enters_ring = [&](const Transfer& hop) { return lowered.storages[hop.to.storage].in_ring != kNoAddress; };
  if (std::ranges::none_of(lowered.transfers, enters_ring)) return;
  const int64_t piece = piece_bytes(lowered.program);
  const int64_t slots = prefetch == 0 ? 2 : 4;  // In each direction.
  std::array<int64_t, 2> pieces{};              // Read, and written.
  const std::vector<Transfer> whole = std::exchange(lowered.transfers, {});
  for (auto hop = whole.begin(); hop != whole.end(); ++hop) {
    if (!enters_ring(*hop)) {
      lowered.transfers.push_back(*hop);
      continue;
    }
    Transfer in = *hop;
    Transfer out = *++hop;
    const int direction = in.stream == kDiskReadStream ? 0 : 1;
    for (int64_t left = in.bytes; left > 0; left -= piece) {
      in.bytes = out.bytes = std::min(left, piece);
      Storage& slot = lowered.storages[in.to.storage];
      slot.bytes = in.bytes;
      slot.in_ring = (direction * slots + pieces[direction]++ % slots) * piece;
      lowered.ring_bytes = std::max(lowered.ring_bytes, slot.in_ring + piece);
      lowered.transfers.insert(lowered.transfers.end(), {in, out});
      if (left <= piece) break;
      in.to.storage = out.from.storage = static_cast<int>(lowered.storages.size());
      lowered.storages.push_back(slot);
      in.from.offset += piece;
      out.to.offset += piece;
    }
  }
}

}  // namespace spillway
