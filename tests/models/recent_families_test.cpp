// Qwen3.5, Gemma, gpt-oss and their peers, against transformers and against themselves.

#include <algorithm>

#include "tests/support/backend_test.h"
#include "tests/support/expected.h"
#include "tests/support/recent.h"

namespace spillway::test {
namespace {

class RecentFamilies : public BackendTest {
 protected:
  static Recipe model(const std::string& name) { return Recipe::of_fixture(GetParam(), name); }

  const Rows rows_ = Rows::of_fixtures();
  const std::vector<Sequence> packed_ = rows_.packed({{0, 1, 2, 3, 4, 5}, {6}, {7}});
};
ON_EACH_BACKEND(RecentFamilies);

// transformers saw each row alone, so nothing may cross the end of a packed one.
TEST_P(RecentFamilies, PackedRowsMatchTransformersOverThreeSteps) {
  for (const char* name : kRecentModels) {
    SCOPED_TRACE(name);
    const Tensors expected = expected_of(name, "");
    Training training(model(name).with(at_random(1, 2)));
    const PassResult evaluation = training->forward(packed_);
    EXPECT_NEAR(evaluation.loss / static_cast<double>(evaluation.counts.targets), expected.at("losses")[0], 1e-5);
    for (int step = 0; step < 3; ++step) {
      const StepResult result = training->step(packed_);
      EXPECT_NEAR(result.loss, expected.at("losses")[step], 1e-5);
      EXPECT_NEAR(result.gradient_norm / expected.at("grad_norms")[step], 1, kGradientError);
      if (step > 0) continue;
      EXPECT_EQ(beyond_tolerance(training.gradients(), expected_of(name, "grad/"), kGradientError, kGradientNoise), "");
    }
  }
}

TEST_P(RecentFamilies, NoPlacementOrRecomputationChangesABit) {
  for (const char* name : kRecentModels) {
    const Recipe recipe = model(name).with(StateFormat{DType::kBf16, DType::kBf16});
    const Tensors expected = outcome(recipe.with(statically({}, 2)));
    for (const uint64_t seed : {1, 2, 3})
      EXPECT_EQ(first_difference(outcome(recipe.with(at_random(seed, 2))), expected), "") << name << " " << seed;
  }
}

// Each kind of tensor in turn is all that is trained, so every op meets inputs that want no gradient.
TEST_P(RecentFamilies, TrainingOneKindOfTensorGivesItsGradient) {
  const std::vector<std::pair<const char*, std::vector<const char*>>> cases = {
      {"recent/qwen3_5_moe", {"shared_expert_gate", "shared_expert.up", "q_norm", "A_log"}},
      {"recent/gemma4_moe", {"per_expert_scale", "router.scale", "k_proj", "post_feedforward_layernorm_1"}},
      {"recent/gemma4_e", {"embed_tokens_per_layer", "per_layer_input_gate", "0.self_attn.v_proj", "3.self_attn.q_"}},
      {"recent/gpt_oss", {"sinks", "down_proj_bias", "gate_up_proj_bias", "router.bias"}}};
  for (const auto& [name, parts] : cases) {
    for (const char* part : parts) {
      Recipe recipe = model(name).with(at_random(2, 3));
      recipe.graph.is_frozen = [part](const std::string& tensor) { return tensor.find(part) == std::string::npos; };
      Tensors expected = expected_of(name, "grad/");
      std::erase_if(expected, [&](const auto& entry) { return recipe.graph.is_frozen(entry.first); });
      Training training(recipe);
      training->step(packed_);
      EXPECT_EQ(beyond_tolerance(training.gradients(), expected, kGradientError, kGradientNoise), "")
          << name << " " << part;
    }
  }
}

TEST_P(RecentFamilies, AMicroBatchWithoutTargetsAddsNothing) {
  Rows rows = Rows::random({9}, 1);
  rows.add({3, 4, 5}, {kIgnoredLabel, kIgnoredLabel, kIgnoredLabel});
  const Recipe recipe = model("recent/granite").with(statically({}, 1));
  Training alone(recipe);
  alone->step(rows.packed({{0}}));
  for (const std::vector<std::vector<int>>& order : {std::vector<std::vector<int>>{{1}, {0}}, {{0}, {1}}}) {
    Training both(recipe);
    both->step(rows.packed(order));
    EXPECT_EQ(beyond_tolerance(both.gradients(), alone.gradients(), 0), "");
  }
}

}  // namespace
}  // namespace spillway::test
