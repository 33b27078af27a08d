#include "optim/run/pace.h"

#include <gmock/gmock.h>

#include "tests/support/ranks.h"

namespace spillway::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Lines = std::vector<std::string>;

Lines said(World& world, double planned, const std::vector<double>& steps, const Lines& causes = {}) {
  Lines lines;
  PaceWatch pace(
      world, planned, [&] { return causes; }, [&](const std::string& line) { lines.push_back(line); });
  for (const double seconds : steps) pace.after_step(seconds);
  return lines;
}

TEST(Pace, ASlowRunIsToldOnceWithTheCause) {
  const std::unique_ptr<World> world = make_lone_world();
  EXPECT_THAT(said(*world, 2, {9, 8, 8, 8, 8, 2, 8, 8, 8}, {"it is hot"}),
              ElementsAre(::testing::AllOf(HasSubstr("4.0 times"), HasSubstr("planned: it is hot"))));
  EXPECT_THAT(said(*world, 2, {8, 8, 8, 8, 8}), ElementsAre(HasSubstr("spillway trace")));
}

TEST(Pace, WarmingUpPassingSlownessTinyStepsAndUnmeasuredRatesAreNot) {
  const std::unique_ptr<World> world = make_lone_world();
  EXPECT_THAT(said(*world, 2, {9, 9, 9, 9, 2, 9, 9, 2.9, 2.9, 2.9}), IsEmpty());
  EXPECT_THAT(said(*world, 0.001, std::vector(9, 0.1)), IsEmpty());
  EXPECT_THAT(said(*world, 0, std::vector(9, 100.0)), IsEmpty());
}

TEST(Pace, NamesTheRankThatHasACause) {
  on_ranks(2, [](World& world) {
    const bool slow = world.rank() == 1;
    EXPECT_THAT(said(world, 2, std::vector(5, slow ? 8.0 : 2.0), slow ? Lines{"it is hot"} : Lines{}),
                ElementsAre(HasSubstr("planned: on rank 1 it is hot")));
  });
}

}  // namespace
}  // namespace spillway::test
