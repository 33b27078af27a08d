#include "placement/guest.h"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

Range largest_gap(std::vector<Range> taken, int64_t space_bytes) {
  std::ranges::sort(taken, {}, &Range::begin);
  taken.push_back({space_bytes, space_bytes});
  Range largest;
  int64_t free = 0;
  for (const Range& range : taken) {
    if (range.begin - free > largest.end - largest.begin) largest = {free, range.begin};
    free = std::max(free, range.end);
  }
  return largest;
}

// The guest was laid out alone, with what persists at the bottom. The rest moves as a whole.
bool move_in(Lowered& guest, Space space, std::span<const int64_t> addresses, int64_t space_bytes) {
  std::vector<Range> taken;
  std::vector<Storage*> own;
  int64_t bottom = 0;
  for (Storage& storage : guest.storages) {
    if (storage.space != space) continue;
    if (storage.fixed && guest.program.buffers[storage.buffer].persistent()) {
      bottom += storage.bytes;
      storage.address = addresses[storage.buffer];
      taken.push_back({storage.address, storage.address + storage.bytes});
    } else {
      own.push_back(&storage);
    }
  }
  const Range gap = largest_gap(std::move(taken), space_bytes);
  for (Storage* storage : own) storage->address += gap.begin - bottom;
  return std::exchange(guest.space_bytes[static_cast<int>(space)], space_bytes) - bottom <= gap.end - gap.begin;
}

}  // namespace

std::optional<Schedule> schedule_as_guest(const PlacementProblem& problem, const Plan& host, Program guest,
                                          bool keeps_gradients) {
  // Borrowed, they are proved to stay as they are.
  for (size_t id = 0; keeps_gradients && guest.buffers[id].kind != BufferKind::kInput; ++id) {
    guest.buffers[id].borrowed = host.schedule.program.buffers[id].outlasts_step;
  }
  for (int prefetch = host.placement.prefetch;; prefetch /= 2) {
    Draft draft(problem, guest, prefetch);
    const auto fits = [&](const Tier& tier) {
      return move_in(draft.lowered(), tier.space, host.schedule.homes, host.schedule.bytes_in(tier.space));
    };
    if (std::ranges::all_of(kTiers, fits))
      return make_plan(draft.lowered(), host.footprint, problem.machine.rates).schedule;
    if (prefetch == 0) return std::nullopt;
  }
}

}  // namespace spillway
