#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "placement/lower/task_tree.h"

namespace spillway {

// Which addresses are taken during which tasks. A pipeline keeps thousands of buffers alive at once, so this is a
// segment tree over the tasks whose nodes hold merged runs of addresses, and no query looks at each buffer.
class Occupancy {
 public:
  // Only the nodes that make up these lives keep runs. Nearly all lives are short, and a node over much of the step
  // would gather a run from every layer.
  Occupancy(size_t tasks, std::span<const TaskRange> lives);

  // Takes the lowest `bytes` from `least` on that are free during one of those lives, and returns their start.
  int64_t take(TaskRange life, int64_t bytes, int64_t least);

  int64_t steps() const { return steps_; }  // The work done so far.

 private:
  struct Run {
    int64_t begin = 0;
    int64_t end = 0;
  };
  using Runs = std::vector<Run>;  // Ascending, with gaps between them.

  struct Node {
    Runs throughout;  // Taken during all of its tasks,
    Runs at_times;    // and taken by what was recorded at the node or below it.
    int above = -1;   // The nearest ancestor that keeps runs.
    int query = 0;    // The last that met it as an ancestor.
    bool has_children = false;
  };

  void find_nodes(TaskRange life);
  void add(Runs& runs, Run run);
  int64_t first_gap(const Runs& runs, int64_t least, int64_t bytes);

  size_t tasks_;
  std::vector<int> kept_;  // For each node of the tree, its place in `nodes_`, or else its nearest ancestor's.
  std::vector<Node> nodes_;
  std::vector<Node*> within_;  // The nodes that make up the present query's tasks,
  std::vector<Node*> above_;   // and their ancestors.
  int query_ = 0;
  int64_t steps_ = 0;
};

}  // namespace spillway
