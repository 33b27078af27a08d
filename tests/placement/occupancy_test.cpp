#include "placement/lower/occupancy.h"

#include <gtest/gtest.h>

#include <random>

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

TEST(Occupancy, FindsTheGapThatLookingAtEveryBufferFinds) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (const int tasks : {1, 2, 7, 64, 100}) {
    Occupancy occupancy(tasks);
    std::vector<Taken> all;
    for (int i = 0; i < 300; ++i) {
      const int first = below(tasks);
      Taken wanted{first, first + below(1 + below(tasks - first)), below(40), 1 + below(20)};
      const int64_t start = occupancy.take(wanted.first, wanted.last, wanted.bytes, wanted.start);
      ASSERT_EQ(start, first_fit(all, wanted)) << "buffer " << i << " over " << tasks << " tasks";
      wanted.start = start;
      all.push_back(wanted);
    }
  }
}

}  // namespace
}  // namespace spillway
