#include "placement/cost/rank_reserve.h"

#include <gmock/gmock.h>

#include "optim/session/blueprint.h"
#include "placement/cost/cards.h"
#include "runtime/base/units.h"
#include "tests/support/files.h"

namespace spillway {
namespace {

using ::testing::ElementsAre;

class RankReserves : public ::testing::Test {
 protected:
  RankReserves() { test::write_file(folder_ / "config.json", R"({"model_type": "mixtral", "num_hidden_layers": 4})"); }

  Blueprint blueprint(int ranks, int tp, int pp, int ep, const char* card = "h100") const {
    return {{.model = folder_.path(), .nproc = ranks, .tp = tp, .pp = pp, .ep = ep, .machine = card},
            Blueprint::Purpose::kPlan,
            [](const std::string&) {}};
  }

  static std::vector<Group> groups(const Blueprint& planned) {
    return groups_of(planned.step().graph().mesh(), planned.step().layout());
  }

  static int64_t on_device(const Blueprint& planned, const std::optional<Machine>& machine = std::nullopt) {
    return rank_reserve(machine.value_or(planned.machine()), planned.step().graph().mesh(), planned.step().layout())
        .device;
  }

  test::ScratchFolder folder_;
};

TEST_F(RankReserves, FollowTheGroupsAndThePeers) {
  EXPECT_THAT(groups(blueprint(8, 1, 1, 1)), ElementsAre(Group::kData));
  EXPECT_THAT(groups(blueprint(8, 2, 2, 1)), ElementsAre(Group::kData, Group::kTensor, Group::kPipeline));
  EXPECT_THAT(groups(blueprint(8, 1, 1, 4)), ElementsAre(Group::kData, Group::kExpert, Group::kExpertData));

  EXPECT_EQ(on_device(blueprint(1, 1, 1, 1)), 0);
  const int64_t zero = on_device(blueprint(8, 1, 1, 1));
  EXPECT_GT(zero, 0.7e9);
  EXPECT_LT(zero, kGiB);
  // One more communicator, and the all-to-all as it was measured on eight H100s.
  EXPECT_NEAR(on_device(blueprint(8, 1, 1, 8)) - zero, 0.7e9 + 3.3e9, 0.1e9);
  EXPECT_LT(on_device(blueprint(8, 1, 1, 8, "rtx4090")), zero + 1.2e9);
}

TEST_F(RankReserves, WhatWasMeasuredReplacesTheEstimate) {
  Machine machine = reference_machine();
  machine.found_rank_reserve = {5 * kGiB, kGiB};
  EXPECT_EQ(on_device(blueprint(2, 1, 1, 1), machine), 5 * kGiB);
}

}  // namespace
}  // namespace spillway
