#include "placement/lower/occupancy.h"

#include <gtest/gtest.h>

#include <random>

#include "placement/lower/skyline.h"

namespace spillway {
namespace {

struct Taken {
  int first, last;
  int64_t start, bytes;
};

int64_t first_fit(const std::vector<Taken>& all, Taken wanted) {
  for (bool moved = true; moved;) {
    moved = false;
    for (const Taken& other : all) {
      if (other.last < wanted.first || wanted.last < other.first) continue;
      if (other.start + other.bytes <= wanted.start || wanted.start + wanted.bytes <= other.start) continue;
      wanted.start = other.start + other.bytes;
      moved = true;
    }
  }
  return wanted.start;
}

TaskRange some_range(std::mt19937& random, int tasks) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const int first = below(tasks);
  return {first, first + below(1 + below(tasks - first))};
}

TEST(Skyline, FindsTheHeightThatLookingAtEveryRoofFinds) {
  std::mt19937 random(1);
  for (const int tasks : {1, 2, 7, 64, 100}) {
    std::vector<Skyline::Roof> roofs(12);
    for (Skyline::Roof& roof : roofs) roof = {some_range(random, tasks), static_cast<int64_t>(random() % 1000)};
    Skyline skyline(tasks, roofs);
    for (int i = 0; i < 200; ++i) {
      const TaskRange range = some_range(random, tasks);
      int64_t highest = 0;
      for (const auto& [over, height] : roofs) {
        if (over.first <= range.last && range.first <= over.last) highest = std::max(highest, height);
      }
      ASSERT_EQ(skyline.highest(range), highest) << range.first << " to " << range.last << " of " << tasks;
    }
  }
}

TEST(Occupancy, FindsTheGapThatLookingAtEveryBufferFinds) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (const int tasks : {1, 2, 7, 64, 100, 1500}) {
    std::vector<TaskRange> lives(300);
    for (TaskRange& life : lives) life = some_range(random, tasks);
    Occupancy occupancy(tasks, lives);
    std::vector<Taken> all;
    for (const TaskRange life : lives) {
      Taken wanted{life.first, life.last, below(40), 1 + below(20)};
      const int64_t start = occupancy.take(life, wanted.bytes, wanted.start);
      ASSERT_EQ(start, first_fit(all, wanted)) << "buffer " << all.size() << " over " << tasks << " tasks";
      wanted.start = start;
      all.push_back(wanted);
    }
  }
}

}  // namespace
}  // namespace spillway
