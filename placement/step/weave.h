#pragma once

#include <algorithm>
#include <vector>

#include "runtime/schedule/program.h"

namespace spillway {

// The tasks of one section, into which more can be woven without moving the positions that are being looked at.
class Weave {
 public:
  void append(std::span<Task> tasks);  // Moves them.
  void mark_turn();                    // The next task begins the backward pass. Only the first mark counts.

  std::vector<Task>& tasks() { return tasks_; }
  int size() const { return static_cast<int>(tasks_.size()); }
  int turn() const { return std::min(turn_, size() - 1); }

  // The new task takes the block and the visit of the one at that position.
  void before(int position, Task task) { insertions_.emplace_back(2 * position, std::move(task)); }
  void after(int position, Task task) { insertions_.emplace_back(2 * position + 1, std::move(task)); }

  // Where the visit before that task's starts, and where the visit after it ends.
  int one_visit_earlier(int position) const;
  int one_visit_later(int position) const;

  // Makes the insertions take effect. Those at one position keep their order.
  void settle();

  void finish_into(Program& program, int slots = 1, int repeats = 1);

 private:
  std::vector<Task> tasks_;
  std::vector<std::pair<int, Task>> insertions_;
  int turn_ = INT32_MAX;
};

}  // namespace spillway
