#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "placement/lower/task_tree.h"

namespace spillway {

// How high a stack of storages stands at each task. Most of a stack lives for much of the step, so a walk over each
// one's tasks would take time by the square of the model's depth.
class Skyline {
 public:
  struct Roof {
    TaskRange over;
    int64_t height = 0;
  };

  Skyline() = default;
  Skyline(size_t tasks, std::span<const Roof> roofs);

  // The highest roof over any of these tasks, or 0.
  int64_t highest(TaskRange range);

  int64_t steps() const { return steps_; }  // The work done so far.

 private:
  std::vector<int64_t> heights_;  // A segment tree, whose second half is the tasks.
  int64_t steps_ = 0;
};

}  // namespace spillway
