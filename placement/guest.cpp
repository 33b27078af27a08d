#include "placement/guest.h"

#include <algorithm>
#include <utility>

namespace spillway {
namespace {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
};

// For each buffer, whether it is a gradient that one section leaves for another.
std::vector<bool> lasting_gradients(const Program& program) {
  std::vector<bool> lasts(program.buffers.size());
  std::vector<const Section*> first_user(program.buffers.size());
  for (const Section& section : program.sections) {
    for (int task = section.begin; task < section.end; ++task) {
      for (const Operand& operand : program.tasks[task].operands) {
        if (operand.buffer == kNoBuffer || program.buffers[operand.buffer].kind != BufferKind::kGradient) continue;
        if (first_user[operand.buffer] == nullptr) first_user[operand.buffer] = &section;
        if (first_user[operand.buffer] != &section || program.buffers[operand.buffer].outlasts_step)
          lasts[operand.buffer] = true;
      }
    }
  }
  return lasts;
}

// Marks those gradients in the guest, so that the verifier proves them untouched. Returns each buffer's address in the
// host, where it has to keep one.
std::vector<int64_t> borrow(Program& guest, const Schedule& host, bool keeps_gradients) {
  const auto shared = std::ranges::find(guest.buffers, BufferKind::kInput, &Buffer::kind) - guest.buffers.begin();
  std::vector<int64_t> addresses(host.homes.begin(), host.homes.begin() + shared);
  addresses.resize(guest.buffers.size(), kNoAddress);
  if (!keeps_gradients) return addresses;
  const std::vector<bool> lasts = lasting_gradients(host.program);
  for (BufferId id = 0; id < std::ssize(lasts); ++id) {
    if (!lasts[id]) continue;
    if (id >= shared) addresses.push_back(host.homes[id]);
    guest.buffers[id < shared ? id : guest.add(host.program.buffers[id])].borrowed = true;
  }
  return addresses;
}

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
  const std::vector<int64_t> addresses = borrow(guest, host.schedule, keeps_gradients);
  for (int prefetch = host.placement.prefetch;; prefetch /= 2) {
    Draft draft(problem, guest, prefetch);
    const auto fits = [&](Space space) {
      return move_in(draft.lowered(), space, addresses, host.schedule.bytes_in(space));
    };
    if (fits(Space::kDevice) && fits(Space::kHost))
      return make_plan(draft.lowered(), host.footprint, problem.machine.rates).schedule;
    if (prefetch == 0) return std::nullopt;
  }
}

}  // namespace spillway
