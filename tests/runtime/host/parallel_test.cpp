#include "runtime/host/parallel.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/base/error.h"

namespace spillway {
namespace {

using Blocks = std::vector<std::pair<int64_t, int64_t>>;

Blocks blocks_of(int64_t count, int64_t block) {
  std::mutex mutex;
  Blocks blocks;
  parallel_blocks(count, block, [&](int64_t begin, int64_t end) {
    const std::lock_guard lock(mutex);
    blocks.emplace_back(begin, end);
  });
  std::sort(blocks.begin(), blocks.end());
  return blocks;
}

TEST(Parallel, BlocksAreFixedAndOnlyTheLastIsShort) {
  EXPECT_EQ(blocks_of(0, 4), Blocks{});
  EXPECT_EQ(blocks_of(3, 4), (Blocks{{0, 3}}));
  EXPECT_EQ(blocks_of(8, 4), (Blocks{{0, 4}, {4, 8}}));
  EXPECT_EQ(blocks_of(9, 4), (Blocks{{0, 4}, {4, 8}, {8, 9}}));
}

TEST(Parallel, CountsBeyondThirtyTwoBits) {
  constexpr int64_t kBig = int64_t{1} << 32;
  EXPECT_EQ(blocks_of(2 * kBig + 1, kBig), (Blocks{{0, kBig}, {kBig, 2 * kBig}, {2 * kBig, 2 * kBig + 1}}));
}

// Each stream is a thread that runs loops of its own.
TEST(Parallel, NestedLoopsOnSeveralThreadsVisitEachElementOnce) {
  constexpr int kThreads = 3;
  constexpr int64_t kSide = 101;
  std::vector<std::atomic<int>> visits(kSide * kSide);
  const auto visit_all = [&] {
    parallel_blocks(kSide, 1, [&](int64_t row, int64_t /*end*/) {
      parallel_blocks(kSide, 7, [&](int64_t begin, int64_t end) {
        for (int64_t column = begin; column < end; ++column) ++visits[row * kSide + column];
      });
    });
  };
  std::vector<std::thread> threads(kThreads);
  for (auto& thread : threads) thread = std::thread(visit_all);
  for (auto& thread : threads) thread.join();
  EXPECT_EQ(std::count(visits.begin(), visits.end(), kThreads), kSide * kSide);
}

TEST(Parallel, AnErrorReachesTheCallerAndLaterLoopsStillRun) {
  const auto body = [](int64_t begin, int64_t /*end*/) {
    if (begin == 77) refuse("block {}", begin);
  };
  EXPECT_THAT([&] { parallel_blocks(100, 1, body); }, testing::ThrowsMessage<Refusal>(testing::StrEq("block 77")));
  EXPECT_EQ(blocks_of(100, 1).size(), 100U);
}

}  // namespace
}  // namespace spillway
