// Slices of tokens, and blocks that keep not even their output, on rows short enough to run.

#include <gmock/gmock.h>

#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

// The last slice is shorter, and outcome() has steps that leave some slices empty.
Placer sliced(const Placer& place, bool drops_outputs = false) {
  return [=](const Workload& workload) {
    Placement placement = place(workload);
    for (size_t block = 0; block < placement.blocks.size(); ++block) {
      placement.blocks[block].slice_tokens = 32;
      placement.blocks[block].drops_output = drops_outputs && block == 1;
    }
    return placement;
  };
}

class LongRows : public BackendTest {
 protected:
  static std::vector<Recipe> recipes() {
    std::vector<Recipe> all(3, Recipe{.backend = GetParam()});
    all[0].config.mlp_bias = true;
    all[1].config.lora = {.rank = 4, .alpha = 8, .dropout = 0.2};
    all[1].graph.is_frozen = [](const std::string& name) { return !is_adapter(name); };
    all[2].config.experts = {.count = 4, .top_k = 2, .intermediate = 16, .layers = {1}};
    for (const std::string name : {"gpt2", "bert", "recent/gemma4_e", "recent/gemma4_moe", "recent/gpt_oss",
                                   "recent/olmo3", "recent/qwen3_5_moe"}) {
      all.push_back({.backend = GetParam(), .model = Recipe::of_fixture(GetParam(), name).model});
    }
    return all;
  }
};
ON_EACH_BACKEND(LongRows);

TEST_P(LongRows, SlicesGiveTheLossAndGradientsOfTheWhole) {
  const Rows rows = Rows::random({24, 21, 22}, 3);
  for (const Recipe& recipe : recipes()) {
    Training whole(recipe.with(statically({}, 3)));
    Training cut(recipe.with(sliced(statically({}, 3))));
    EXPECT_GT(cut->plan().schedule.program.tasks.size(), 5 * whole->plan().schedule.program.tasks.size() / 4);
    EXPECT_NEAR(cut->forward(rows.unpacked()).loss, whole->forward(rows.unpacked()).loss, 1e-3);
    EXPECT_NEAR(cut->step(rows.unpacked()).loss, whole->step(rows.unpacked()).loss, 1e-5);
    EXPECT_EQ(beyond_tolerance(cut.gradients(), whole.gradients(), 1e-5, 1e-7), "");
  }
}

TEST_P(LongRows, NoPlacementChangesABitOfThem) {
  int seed = 0;
  for (Recipe recipe : recipes()) {
    recipe = recipe.with(StateFormat{DType::kBf16, DType::kBf16});
    const Tensors expected = outcome(recipe.with(sliced(statically({}, 3))));
    for (const Placer& place : {sliced(at_random(++seed, 3)), sliced(at_random(++seed, 3), true),
                                sliced(statically({}, 3, {.recompute = Recompute::kProjections})),
                                sliced(statically({}, 3, {.recompute = Recompute::kAll}), true)}) {
      EXPECT_EQ(first_difference(outcome(recipe.with(place)), expected), "") << seed;
    }
  }
}

}  // namespace
}  // namespace spillway::test
