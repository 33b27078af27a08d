// Experts whose products gather and gate, against the same experts with an op for each stage.

#include <algorithm>

#include "tests/support/hopper_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

constexpr const char* kAnExpertsPart = "experts.0.up_proj";

class FusedExperts : public HopperTest {
 protected:
  static Recipe recipe(DType type = DType::kBf16, DType gradient_type = DType::kBf16) {
    Recipe recipe = Recipe{GetParam()}.with(StateFormat{type, gradient_type});
    recipe.config.hidden = 64;
    recipe.config.experts = {5, 2, 320, 0.01F, {0, 1}};
    recipe.step.chunk_size.reset();
    return recipe;
  }

  static bool is_fused(Training& training) {
    return std::ranges::any_of(training->plan().schedule.program.tasks,
                               [](const Task& task) { return task.op->name() == "experts' gating"; });
  }

  Tensors gradients(const Recipe& recipe, bool fused) const {
    Training training(recipe);
    EXPECT_EQ(is_fused(training), fused);
    training->step(rows_.packed({{0, 1}, {2}, {3, 4}}));
    return training.gradients();
  }

  const Rows rows_ = Rows::random({9, 15, 24, 1, 17}, 3);
};
ON_EACH_BACKEND(FusedExperts);

// Freezing a part of an expert rules the fused products out, and changes no other gradient.
TEST_P(FusedExperts, GiveTheGradientsOfTheStages) {
  const DType type = on_gpu() ? DType::kBf16 : DType::kFp32;
  for (const std::string trained : {"", "mlp.gate.", "down_proj", "1.mlp", "embed_tokens"}) {
    Recipe fused = recipe(type, DType::kFp32).with(at_random(trained.size(), 2));
    fused.graph.is_frozen = [=](const std::string& tensor) { return tensor.find(trained) == std::string::npos; };
    Recipe staged = fused;
    staged.graph.is_frozen = [](const std::string& tensor) { return tensor.find(kAnExpertsPart) != std::string::npos; };
    Tensors actual = gradients(fused, true);
    Tensors expected = gradients(staged, false);
    std::erase_if(actual, [&](const auto& entry) { return staged.graph.is_frozen(entry.first); });
    std::erase_if(expected, [&](const auto& entry) { return fused.graph.is_frozen(entry.first); });
    EXPECT_EQ(beyond_tolerance(actual, expected, on_gpu() ? 0.03 : 1e-5), "") << trained;
  }
}

TEST_P(FusedExperts, NoPlacementOrRecomputationChangesABit) {
  for (const DType gradient_type : {DType::kBf16, DType::kFp32}) {
    const Recipe model = recipe(DType::kBf16, gradient_type);
    const Tensors expected = outcome(model.with(statically({}, 2)));
    for (const uint64_t seed : {1, 2, 3, 4})
      EXPECT_EQ(first_difference(outcome(model.with(at_random(seed, 2))), expected), "") << seed;
  }
}

}  // namespace
}  // namespace spillway::test
