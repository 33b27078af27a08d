#include "placement/lower/occupancy.h"

#include <algorithm>

namespace spillway {

void Occupancy::add(Runs& runs, Run run) {
  const auto first = std::ranges::lower_bound(runs, run.begin, {}, &Run::end);
  auto end = first;
  for (; end != runs.end() && end->begin <= run.end; ++end) {
    run = {std::min(run.begin, end->begin), std::max(run.end, end->end)};
  }
  if (first == end) {
    runs.insert(first, run);
  } else {
    *first = run;
    runs.erase(first + 1, end);
  }
}

int64_t Occupancy::first_gap(const Runs& runs, int64_t least, int64_t bytes) {
  auto run = std::ranges::upper_bound(runs, least, {}, &Run::end);
  for (; run != runs.end() && run->begin < least + bytes; ++run) least = run->end;
  return least;
}

int64_t Occupancy::take(int first, int last, int64_t bytes, int64_t least) {
  if (bytes == 0) return least;
  within_.clear();
  above_.clear();
  for (size_t low = leaves_ + first, high = leaves_ + last + 1; low < high; low /= 2, high /= 2) {
    if (low % 2 == 1) within_.push_back(low++);
    if (high % 2 == 1) within_.push_back(--high);
  }
  for (size_t node : within_) {
    for (node /= 2; node > 0 && std::ranges::find(above_, node) == above_.end(); node /= 2) above_.push_back(node);
  }

  int64_t start = least;
  do {
    least = start;
    for (const size_t node : above_) start = first_gap(throughout_[node], start, bytes);
    for (const size_t node : within_) start = first_gap(at_times_[node], start, bytes);
  } while (start != least);

  const Run run{start, start + bytes};
  for (const size_t node : within_) {
    add(throughout_[node], run);
    add(at_times_[node], run);
  }
  for (const size_t node : above_) add(at_times_[node], run);
  return start;
}

}  // namespace spillway
