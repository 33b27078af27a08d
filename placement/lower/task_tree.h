#pragma once

#include <cstddef>

namespace spillway {

struct TaskRange {
  int first = 0;
  int last = 0;  // Included.
};

// In a segment tree over the tasks, node n has the children 2n and 2n + 1, and task t is node `tasks` + t. This calls
// `visit` for the few nodes that together make up the range.
template <class Visit>
void for_nodes_within(size_t tasks, TaskRange range, const Visit& visit) {
  for (size_t low = tasks + range.first, high = tasks + range.last + 1; low < high; low /= 2, high /= 2) {
    if (low % 2 == 1) visit(low++);
    if (high % 2 == 1) visit(--high);
  }
}

}  // namespace spillway
