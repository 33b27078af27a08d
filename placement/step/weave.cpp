#include "placement/step/weave.h"

#include <numeric>

namespace spillway {

void Weave::append(std::span<Task> tasks) {
  for (Task& task : tasks) {
    if (!tasks_.empty()) {
      const Task& last = tasks_.back();
      if (task.overlaps()) task.block = last.block;
      task.visit = last.visit + (last.block != task.block ? 1 : 0);
    }
    tasks_.push_back(std::move(task));
  }
}

void Weave::mark_turn() { turn_ = std::min(turn_, size()); }

int Weave::one_visit_earlier(int position) const {
  const int visit = tasks_[position].visit - 1;
  while (position > 0 && tasks_[position - 1].visit >= visit) --position;
  return position;
}

int Weave::one_visit_later(int position) const {
  const int visit = tasks_[position].visit + 1;
  while (position + 1 < size() && tasks_[position + 1].visit <= visit) ++position;
  return position;
}

void Weave::settle() {
  if (insertions_.empty()) return;
  std::vector<size_t> order(insertions_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return insertions_[index].first; });
  std::vector<Task> woven;
  woven.reserve(tasks_.size() + order.size());
  auto next = order.begin();
  const int old_turn = turn();
  for (int position = 0; position < size(); ++position) {
    const auto insert = [&, block = tasks_[position].block, visit = tasks_[position].visit](int key) {
      for (; next != order.end() && insertions_[*next].first == key; ++next) {
        woven.push_back(std::move(insertions_[*next].second));
        woven.back().block = block;
        woven.back().visit = visit;
      }
    };
    insert(2 * position);
    if (position == old_turn) turn_ = static_cast<int>(woven.size());
    woven.push_back(std::move(tasks_[position]));
    insert(2 * position + 1);
  }
  tasks_ = std::move(woven);
  insertions_.clear();
}

void Weave::finish_into(Program& program, int slots, int repeats) {
  settle();
  const auto begin = static_cast<int>(program.tasks.size());
  program.sections.push_back({begin, begin + turn(), begin + size(), slots, repeats});
  std::ranges::move(tasks_, std::back_inserter(program.tasks));
}

}  // namespace spillway
