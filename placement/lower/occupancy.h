#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace spillway {

// Which addresses are taken during which tasks. A pipeline keeps thousands of buffers alive at once, so this is a
// segment tree over the tasks whose nodes hold merged runs of addresses, and no query looks at each buffer.
class Occupancy {
 public:
  explicit Occupancy(size_t tasks) : leaves_(tasks), throughout_(2 * tasks), at_times_(2 * tasks) {}

  // Takes the lowest `bytes` from `least` on that are free from task `first` to task `last`, and returns their start.
  int64_t take(int first, int last, int64_t bytes, int64_t least);

 private:
  struct Run {
    int64_t begin = 0;
    int64_t end = 0;
  };
  using Runs = std::vector<Run>;  // Ascending, with gaps between them.

  static void add(Runs& runs, Run run);
  static int64_t first_gap(const Runs& runs, int64_t least, int64_t bytes);

  size_t leaves_;
  std::vector<Runs> throughout_;  // Taken during all of a node's tasks,
  std::vector<Runs> at_times_;    // and taken by what was recorded at the node or below it.
  std::vector<size_t> within_;    // The nodes that make up the present query's tasks,
  std::vector<size_t> above_;     // and their ancestors.
};

}  // namespace spillway
