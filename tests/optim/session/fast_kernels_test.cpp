// The other tests train deterministically, which leaves out the kernels that a user's run takes.

#include <cmath>

#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

class FastKernels : public BackendTest {
 protected:
  static Recipe with_heads(int kv_heads, int head_size) {
    Recipe recipe{.backend = GetParam(), .deterministic = false, .delayed = false};
    recipe.config = {.vocabulary = 50,
                     .hidden = 128,
                     .intermediate = 128,
                     .layers = 2,
                     .heads = 4,
                     .kv_heads = kv_heads,
                     .head_size = head_size,
                     .init_deviation = 0.05F,
                     .windows = {0, 100}};
    for (int pair = 0; pair < head_size / 2; ++pair) {
      recipe.config.rope_frequencies.push_back(std::pow(0.8F, static_cast<float>(pair)));
    }
    recipe.step = {.batch = 3, .sequence_length = 256, .chunk_size = 100000};
    recipe.session.optimizer.learning_rate = {0};
    return recipe;
  }
};
ON_EACH_BACKEND(FastKernels);

TEST_P(FastKernels, GiveTheGradientsOfFp32ForFullAndPackedRowsOnPoisonedMemory) {
  const Rows rows = Rows::random({256, 256, 256, 130, 125, 2, 61, 190}, 1);
  const std::vector<std::vector<std::vector<int>>> steps = {{{0}, {1}, {2}}, {{0}, {3, 4}, {1}}, {{1}, {5, 6, 7}}};
  for (const auto& [kv_heads, head_size] : {std::pair{4, 128}, {2, 64}}) {
    const Recipe recipe = with_heads(kv_heads, head_size).with(at_random(kv_heads, 3));
    Training exact(recipe);
    Training fast(recipe.with(StateFormat{DType::kBf16, DType::kBf16}));
    for (const auto& sequences : steps) {
      SCOPED_TRACE(fmt::format("{} key heads, step {}", kv_heads, &sequences - steps.data()));
      EXPECT_NEAR(fast->step(rows.packed(sequences)).loss, exact->step(rows.packed(sequences)).loss, 1e-2);
      EXPECT_EQ(beyond_tolerance(fast.gradients(), exact.gradients(), 0.04), "");
    }
  }
}

// Every expert is chosen, since rounding would otherwise change some token's choice. On a GPU they are wide enough for
// a 16-bit sum to take several terms. A frozen tensor leaves some to the grouped kernel, and some to single products.
TEST_P(FastKernels, SumTheExpertsGradientsOverMicroBatches) {
  const Rows rows = Rows::random({40, 33, 7}, 1);
  Recipe recipe = with_heads(4, 64).with(statically({}, 2));
  recipe.config.layers = 1;
  recipe.config.windows = {};
  recipe.config.experts = {.count = 32, .top_k = 32, .intermediate = on_gpu() ? 2304 : 16};
  recipe.config.experts.layers = {0};
  recipe.step = {.batch = 3, .sequence_length = 40, .moments = Moments::kNone};
  for (const char* frozen : {"no tensor", "experts.2.up_proj"}) {
    recipe.graph.is_frozen = [frozen](const std::string& name) { return name.find(frozen) != std::string::npos; };
    Training exact(recipe);
    exact->step(rows.unpacked());
    const Tensors expected = exact.gradients();
    for (const DType type : {DType::kBf16, DType::kFp32}) {
      Training fast(recipe.with(StateFormat{DType::kBf16, type, true, Moments::kNone}));
      fast->step(rows.unpacked());
      EXPECT_EQ(beyond_tolerance(fast.gradients(), expected, 0.04), "") << frozen << ", " << name_of(type);
    }
  }
}

}  // namespace
}  // namespace spillway::test
