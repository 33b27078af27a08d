#pragma once

#include <vector>

#include "placement/lower/lowering.h"

namespace spillway {

// A task or a transfer, with the earlier ones that it must follow because they touch the same addresses.
struct Work {
  StreamId stream = kComputeStream;
  int index = 0;  // Of the task, or of the transfer.
  double seconds = 0;
  int first_dependency = 0;
  int end_dependency = 0;
  int follows = -1;         // See Instruction::follows.
  double memory_share = 1;  // Of a task of the CPU's: how near its traffic comes to the most that an update moves.

  bool is_copy() const { return link_on(stream) != nullptr; }
};

// One section. Tasks keep their order within their stream, which is not listed; copies may go in any order that the
// dependencies allow.
struct WorkGraph {
  std::vector<Work> work;
  std::vector<int> dependencies;

  std::span<const int> dependencies_of(const Work& item) const {
    return {dependencies.data() + item.first_dependency, dependencies.data() + item.end_dependency};
  }
};

WorkGraph derive_dependencies(const Lowered& lowered, const Section& section, const Rates& rates);

}  // namespace spillway
