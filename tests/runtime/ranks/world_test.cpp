#include "runtime/ranks/world.h"

#include <gmock/gmock.h>
#include <sched.h>

#include "runtime/host/host.h"
#include "tests/support/ranks.h"

namespace spillway {
namespace {

// Empty on rank 0, long on the others, and with zero bytes inside.
std::string text_of(int rank) { return std::string(rank * 100'000, '\0') + std::string(rank, 'a' + rank); }

class WorldOfRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(On, WorldOfRanks, testing::Values(2, 3, 4, 8), testing::PrintToStringParamName());

TEST_P(WorldOfRanks, GathersTextsOfAnyLength) {
  test::on_ranks(GetParam(), [](World& world) {
    EXPECT_EQ(world.size(), GetParam());
    EXPECT_EQ(world.local_size(), GetParam());
    EXPECT_EQ(world.local_rank(), world.rank());
    std::vector<std::string> all;
    for (int rank = 0; rank < world.size(); ++rank) all.push_back(text_of(rank));
    EXPECT_TRUE(world.all_gather(text_of(world.rank())) == all);
    if (world.rank() != 0) all.clear();
    EXPECT_TRUE(world.gather(text_of(world.rank())) == all);
    EXPECT_EQ(world.all_gather(""), std::vector<std::string>(world.size()));
  });
}

TEST_P(WorldOfRanks, SharesOutTheCpus) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  test::on_ranks(GetParam(), [&](World& world) {
    cpu_set_t mine;
    ASSERT_EQ(sched_getaffinity(0, sizeof mine, &mine), 0);
    EXPECT_LE(Topology().cpus(), CPU_COUNT(&mine));
    cpu_set_t used{};
    int count = 0;
    for (const std::string& bytes : world.all_gather({reinterpret_cast<const char*>(&mine), sizeof mine})) {
      bytes.copy(reinterpret_cast<char*>(&mine), sizeof mine);
      CPU_OR(&used, &used, &mine);
      count += CPU_COUNT(&mine);
    }
    EXPECT_TRUE(CPU_EQUAL(&used, &allowed));
    EXPECT_EQ(count, std::max(CPU_COUNT(&allowed), world.size()));
  });
}

TEST(World, IsAloneWithoutALauncher) {
  const std::unique_ptr<World> world = join_world({});
  EXPECT_EQ(world->size(), 1);
  EXPECT_THAT(world->all_gather("mine"), testing::ElementsAre("mine"));
  EXPECT_THAT(test::read_file("/proc/self/maps"), testing::Not(testing::HasSubstr("libmpi")));
}

TEST(World, CanBeJoinedOnlyOnce) {
  test::on_ranks(2, [](World&) { EXPECT_THROW(join_world({.use_gpu = false}), Error); });
}

TEST(OnRanks, FailsIfOneRankDoesInALaterCall) {
  test::on_ranks(3, [](World& world) { EXPECT_EQ(world.size(), 3); });
  const auto job = test::start_ranks(2, [](World& world) { EXPECT_EQ(world.rank(), 0) << "as intended"; });
  const test::Outcome outcome = job->wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, testing::AllOf(testing::HasSubstr("as intended"), testing::HasSubstr("rank 1 of 2")));
}

}  // namespace
}  // namespace spillway
