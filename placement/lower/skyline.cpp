#include "placement/lower/skyline.h"

#include <algorithm>

namespace spillway {

Skyline::Skyline(size_t tasks, std::span<const Roof> roofs) : heights_(2 * tasks) {
  const auto raise = [&](size_t node, int64_t height) {
    heights_[node] = std::max(heights_[node], height);
    ++steps_;
  };
  for (const Roof& roof : roofs) {
    for_nodes_within(tasks, roof.over, [&](size_t node) { raise(node, roof.height); });
  }
  // Each roof comes down to its tasks, and then each node takes the highest of those below it.
  for (size_t node = 2; node < heights_.size(); ++node) raise(node, heights_[node / 2]);
  for (size_t node = heights_.size(); node-- > 2;) raise(node / 2, heights_[node]);
}

int64_t Skyline::highest(TaskRange range) {
  int64_t height = 0;
  for_nodes_within(heights_.size() / 2, range, [&](size_t node) {
    height = std::max(height, heights_[node]);
    ++steps_;
  });
  return height;
}

}  // namespace spillway
