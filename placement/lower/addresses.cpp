// A space has four parts. What lives for the whole run lies at the bottom. What is alive where forward turns into
// backward is stacked on that, longest-lived first. What is alive between sections hangs from the top, oldest first.
// The two stacks peak at different times, so they share the middle: a layer's gradient takes the place of its
// activations. Everything else is short-lived, and goes into the first gap above the lower stack.

#include <algorithm>
#include <utility>

#include "placement/lower/lowering.h"
#include "placement/lower/occupancy.h"
#include "placement/lower/skyline.h"

namespace spillway {
namespace {

TaskRange life_of(const Storage& storage) { return {storage.begin, storage.end}; }

class Packer {
 public:
  explicit Packer(const Program& program) : program_(program) {}

  int64_t pack(std::vector<Storage>& storages, Space space, int64_t ring_bytes) {
    std::vector<std::vector<Storage*>> lower(program_.sections.size());
    std::vector<Storage*> upper;
    std::vector<Storage*> loose;
    // Weights and state come first, so that they have the same addresses in every program over one placement.
    for (const bool persistent : {true, false}) {
      for (Storage& storage : storages) {
        if (storage.space != space || !storage.fixed || program_.buffers[storage.buffer].persistent() != persistent)
          continue;
        storage.address = base_;
        base_ += storage.bytes;
      }
    }
    const int64_t ring = std::exchange(base_, base_ + ring_bytes);
    for (Storage& storage : storages) {
      if (storage.space != space || storage.fixed) continue;
      if (storage.in_ring != kNoAddress) {
        storage.address = ring + storage.in_ring;
        continue;
      }
      const size_t section = section_of(storage.begin);
      const int turn = program_.sections[section].turn;
      // A result that is born above a full lower stack and lives on would keep the upper stack from coming down.
      if (program_.buffers[storage.buffer].kind == BufferKind::kResult) {
        storage.begin = program_.sections[section].begin;
        storage.end = program_.sections[section].end - 1;
      }
      if (storage.wraps() || storage.end >= program_.sections[section].end) {
        upper.push_back(&storage);
      } else {
        (storage.begin <= turn && turn <= storage.end ? lower[section] : loose).push_back(&storage);
      }
    }
    hang(upper);
    pile(lower);
    fit(loose);
    for (Storage* storage : upper) storage->address = base_ + height_ - storage->address;
    return base_ + height_;
  }

  int64_t steps() const { return steps_ + floor_.steps() + ceiling_.steps(); }

 private:
  size_t section_of(int task) const {
    size_t section = 0;
    while (task >= program_.sections[section].end) ++section;
    return section;
  }

  // For now each address is the depth below the top.
  void hang(std::vector<Storage*>& stack) {
    std::ranges::stable_sort(stack, {},
                             [](const Storage* storage) { return std::pair(storage->begin, -storage->end); });
    const int last_task = static_cast<int>(program_.tasks.size()) - 1;
    std::vector<Skyline::Roof> roofs;
    for (Storage* storage : stack) {
      storage->address = height_ += storage->bytes;
      roofs.push_back({{storage->begin, storage->wraps() ? last_task : storage->end}, height_});
      if (storage->wraps()) roofs.push_back({{0, storage->end}, height_});
    }
    ceiling_ = {program_.tasks.size(), roofs};
  }

  // One stack for each section.
  void pile(std::vector<std::vector<Storage*>>& stacks) {
    std::vector<Skyline::Roof> roofs;
    for (std::vector<Storage*>& stack : stacks) {
      std::ranges::stable_sort(stack, {}, [](const Storage* storage) { return storage->begin - storage->end; });
      int64_t top = 0;
      for (Storage* storage : stack) {
        place(*storage, top);
        top += storage->bytes;
        roofs.push_back({life_of(*storage), top});
      }
    }
    floor_ = {program_.tasks.size(), roofs};
  }

  void fit(std::vector<Storage*>& loose) {
    std::ranges::stable_sort(loose, std::greater<>(), &Storage::bytes);
    std::vector<TaskRange> lives;
    lives.reserve(loose.size());
    for (const Storage* storage : loose) lives.push_back(life_of(*storage));
    Occupancy occupancy(program_.tasks.size(), lives);
    for (Storage* storage : loose) {
      place(*storage, occupancy.take(life_of(*storage), storage->bytes, floor_.highest(life_of(*storage))));
    }
    steps_ = occupancy.steps();
  }

  void place(Storage& storage, int64_t offset) {
    storage.address = base_ + offset;
    height_ = std::max(height_, offset + storage.bytes + ceiling_.highest(life_of(storage)));
  }

  const Program& program_;
  int64_t base_ = 0;
  int64_t height_ = 0;
  Skyline floor_;    // At each task, the top of the lower stack,
  Skyline ceiling_;  // and the depth of the upper.
  int64_t steps_ = 0;
};

}  // namespace

void assign_addresses(Lowered& lowered) {
  for (const Tier& tier : kTiers) {
    if (std::ranges::count(lowered.storages, tier.space, &Storage::space) == 0) continue;
    Packer packer(lowered.program);
    lowered.space_bytes[static_cast<int>(tier.space)] =
        packer.pack(lowered.storages, tier.space, tier.space == Space::kHost ? lowered.ring_bytes : 0);
    lowered.packing_steps += packer.steps();
  }
}

}  // namespace spillway
