// A space has four parts. What lives for the whole run lies at the bottom. What is alive where forward turns into
// backward is stacked on that, longest-lived first. What is alive between sections hangs from the top, oldest first.
// The two stacks peak at different times, so they share the middle: a layer's gradient takes the place of its
// activations. Everything else is short-lived, and goes into the first gap above the lower stack.

#include <algorithm>

#include "placement/lower/lowering.h"
#include "placement/lower/occupancy.h"

namespace spillway {
namespace {

class Packer {
 public:
  explicit Packer(const Program& program)
      : program_(program), floor_(program.tasks.size()), ceiling_(program.tasks.size()), loose_(program.tasks.size()) {}

  int64_t pack(std::vector<Storage>& storages, Space space) {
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
    for (Storage& storage : storages) {
      if (storage.space != space || storage.fixed) continue;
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
    for (std::vector<Storage*>& stack : lower) pile(stack);
    std::ranges::stable_sort(loose, std::greater<>(), &Storage::bytes);
    for (Storage* storage : loose) fit(*storage);
    for (Storage* storage : upper) storage->address = base_ + height_ - storage->address;
    return base_ + height_;
  }

 private:
  size_t section_of(int task) const {
    size_t section = 0;
    while (task >= program_.sections[section].end) ++section;
    return section;
  }

  static int64_t highest(const std::vector<int64_t>& level, const Storage& storage) {
    return *std::max_element(level.begin() + storage.begin, level.begin() + storage.end + 1);
  }

  // For now each address is the depth below the top.
  void hang(std::vector<Storage*>& stack) {
    std::ranges::stable_sort(stack, {},
                             [](const Storage* storage) { return std::pair(storage->begin, -storage->end); });
    for (Storage* storage : stack) {
      storage->address = height_ += storage->bytes;
      const auto at = ceiling_.begin();
      std::fill(at + storage->begin, storage->wraps() ? ceiling_.end() : at + storage->end + 1, height_);
      if (storage->wraps()) std::fill(at, at + storage->end + 1, height_);
    }
  }

  void pile(std::vector<Storage*>& stack) {
    std::ranges::stable_sort(stack, {}, [](const Storage* storage) { return storage->begin - storage->end; });
    int64_t top = 0;
    for (Storage* storage : stack) {
      place(*storage, top);
      top += storage->bytes;
      std::fill(floor_.begin() + storage->begin, floor_.begin() + storage->end + 1, top);
    }
  }

  void fit(Storage& storage) {
    place(storage, loose_.take(storage.begin, storage.end, storage.bytes, highest(floor_, storage)));
  }

  void place(Storage& storage, int64_t offset) {
    storage.address = base_ + offset;
    height_ = std::max(height_, offset + storage.bytes + highest(ceiling_, storage));
  }

  const Program& program_;
  int64_t base_ = 0;
  int64_t height_ = 0;
  std::vector<int64_t> floor_;    // At each task, the top of the lower stack,
  std::vector<int64_t> ceiling_;  // and the depth of the upper.
  Occupancy loose_;
};

}  // namespace

void assign_addresses(Lowered& lowered) {
  for (const Space space : {Space::kDevice, Space::kHost}) {
    lowered.space_bytes[static_cast<int>(space)] = Packer(lowered.program).pack(lowered.storages, space);
  }
}

}  // namespace spillway
