#include "placement/lower/occupancy.h"

#include <algorithm>

namespace spillway {

Occupancy::Occupancy(size_t tasks, std::span<const TaskRange> lives) : tasks_(tasks), kept_(2 * tasks, -1) {
  std::vector<bool> used(kept_.size());
  for (const TaskRange life : lives) for_nodes_within(tasks, life, [&](size_t node) { used[node] = true; });
  nodes_.reserve(std::count(used.begin(), used.end(), true));
  for (size_t node = 1; node < kept_.size(); ++node) {
    kept_[node] = used[node] ? static_cast<int>(nodes_.size()) : kept_[node / 2];
    if (used[node]) nodes_.push_back({.above = kept_[node / 2], .has_children = node < tasks});
  }
}

void Occupancy::find_nodes(TaskRange life) {
  within_.clear();
  above_.clear();
  ++query_;
  for_nodes_within(tasks_, life, [&](size_t node) {
    within_.push_back(&nodes_[kept_[node]]);
    for (int up = within_.back()->above; up >= 0 && nodes_[up].query != query_; up = nodes_[up].above) {
      nodes_[up].query = query_;
      above_.push_back(&nodes_[up]);
    }
  });
}

void Occupancy::add(Runs& runs, Run run) {
  const auto first = std::ranges::lower_bound(runs, run.begin, {}, &Run::end);
  auto end = first;
  for (; end != runs.end() && end->begin <= run.end; ++end) {
    run = {std::min(run.begin, end->begin), std::max(run.end, end->end)};
  }
  steps_ += 1 + (end - first == 1 ? 0 : runs.end() - end);  // Those behind it move.
  if (first == end) {
    runs.insert(first, run);
  } else {
    *first = run;
    runs.erase(first + 1, end);
  }
}

int64_t Occupancy::first_gap(const Runs& runs, int64_t least, int64_t bytes) {
  if (runs.empty() || runs.back().end <= least) return least;
  auto run = std::ranges::upper_bound(runs, least, {}, &Run::end);
  for (++steps_; run != runs.end() && run->begin < least + bytes; ++run, ++steps_) least = run->end;
  return least;
}

int64_t Occupancy::take(TaskRange life, int64_t bytes, int64_t least) {
  if (bytes == 0) return least;
  find_nodes(life);
  int64_t start = least;
  do {
    least = start;
    for (const Node* node : above_) start = first_gap(node->throughout, start, bytes);
    for (const Node* node : within_) start = first_gap(node->at_times, start, bytes);
  } while (start != least);

  const Run run{start, start + bytes};
  for (Node* node : within_) {
    if (node->has_children) add(node->throughout, run);
    add(node->at_times, run);
  }
  for (Node* node : above_) add(node->at_times, run);
  return start;
}

}  // namespace spillway
