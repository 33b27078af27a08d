// The families with experts, GPT-2 and BERT, against transformers and against themselves.

#include <algorithm>

#include "models/families/families.h"
#include "models/hf/config.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/backend_test.h"
#include "tests/support/expected.h"
#include "tests/support/files.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

constexpr std::array kFamilies = {"mixtral", "qwen3_moe", "gpt2", "bert"};

bool is_zero(const std::vector<float>& values) { return std::ranges::count(values, 0.0F) == std::ssize(values); }

class Families : public BackendTest {
 protected:
  static Recipe model(const std::string& name) { return Recipe::of_fixture(GetParam(), name); }

  const Rows rows_ = Rows::of_fixtures();
};
ON_EACH_BACKEND(Families);

// Mixtral's experts are stored one by one and Qwen's fused; GPT-2 has no prefix; BERT has gamma and beta.
TEST_P(Families, MatchTransformersOverThreeSteps) {
  for (const char* family : kFamilies) {
    for (const Placer& placer : {statically({}, 8), at_random(1, 3)}) {
      SCOPED_TRACE(family);
      const Tensors expected = expected_of(family, "");
      Training training(model(family).with(placer));
      for (int step = 0; step < 3; ++step) {
        const PassResult evaluation = training->forward(rows_.unpacked());
        EXPECT_NEAR(evaluation.loss / static_cast<double>(evaluation.counts.targets), expected.at("losses")[step],
                    1e-5);
        const StepResult result =
            training->step(step == 1 ? rows_.packed({{0, 1, 2, 3, 4, 5}, {6}, {7}}) : rows_.unpacked());
        EXPECT_NEAR(result.loss, expected.at("losses")[step], 1e-5);
        EXPECT_NEAR(result.gradient_norm / expected.at("grad_norms")[step], 1, 1e-5);
        ASSERT_EQ(result.balance_loss.has_value(), expected.contains("balance_losses"));
        if (result.balance_loss) {
          EXPECT_NEAR(*result.balance_loss, expected.at("balance_losses")[step], 1e-5);
        }
        if (step > 0) continue;
        EXPECT_EQ(beyond_tolerance(training.gradients(), expected_of(family, "grad/"), kGradientError, kGradientNoise),
                  "");
      }
      EXPECT_EQ(beyond_tolerance(training.read(Field::kWeight), expected_of(family, "adamw/"), 0, 2e-6), "");
    }
  }
}

TEST_P(Families, NoPlacementOrRecomputationChangesABit) {
  for (const char* family : kFamilies) {
    for (const StateFormat& format : {StateFormat{}, StateFormat{DType::kBf16, DType::kBf16}}) {
      const Recipe recipe = model(family).with(format);
      const Tensors expected = outcome(recipe.with(statically({}, 2)));
      for (const uint64_t seed : {1, 2, 3}) {
        EXPECT_EQ(first_difference(outcome(recipe.with(at_random(seed, 2))), expected), "") << family << " " << seed;
      }
    }
  }
}

// On a GPU this takes the fused attention, which for BERT is not causal. Every expert is chosen, since rounding would
// otherwise change some token's choice.
TEST_P(Families, SixteenBitGradientsAreClose) {
  for (const char* family : kFamilies) {
    Recipe recipe = model(family).with(statically({}, 3));
    recipe.deterministic = false;
    if (const Json config = read_config_file(recipe.weights); config["num_experts_per_tok"].exists()) {
      Decoder all = (family == std::string("mixtral") ? families::mixtral : families::qwen3_moe)(config);
      all.experts.top_k = all.experts.count;
      recipe.model = [all](const GraphOptions& options) {
        return all.graph(options, {.balance_weight = all.balance_loss->coefficient});
      };
    }
    Training wide(recipe);
    wide->step(rows_.unpacked());
    for (const DType type : {DType::kBf16, DType::kFp16}) {
      Training narrow(recipe.with(StateFormat{type, type}));
      narrow->step(rows_.unpacked());
      EXPECT_LT(relative_distance(joined(narrow.gradients()), joined(wide.gradients())), 10 * roundoff(type)) << family;
    }
  }
}

TEST_P(Families, FreezingSomeTensorsLeavesTheOtherGradients) {
  const std::vector<std::pair<const char*, std::vector<const char*>>> cases = {
      {"mixtral", {".w3.", "experts.2.w2"}},
      {"mixtral", {"embed", "norm", "self_attn", "gate."}},
      {"mixtral", {"embed", "norm", "self_attn", "experts."}},
      {"gpt2", {"wte", "wpe", "h.0.ln_1.weight", "h.0.attn", "c_fc.bias"}},
      {"bert", {"word", "position", "LayerNorm.bias", "predictions.bias"}}};
  for (const auto& [family, parts] : cases) {
    Recipe recipe = model(family).with(at_random(2, 3));
    recipe.graph.is_frozen = [&parts = parts](const std::string& name) {
      return std::ranges::any_of(parts, [&](const char* part) { return name.find(part) != std::string::npos; });
    };
    Tensors expected = expected_of(family, "grad/");
    std::erase_if(expected, [&](const auto& entry) { return recipe.graph.is_frozen(entry.first); });
    Training training(recipe);
    training->step(rows_.unpacked());
    EXPECT_EQ(beyond_tolerance(training.gradients(), expected, kGradientError, kGradientNoise), "") << parts.back();
  }
}

// Two tokens of one id choose the same two of the first layer's four experts, but for what attention adds.
TEST_P(Families, AnExpertWithNoTokenHasAZeroGradientAndIsStillUpdated) {
  Training training(model("mixtral").with(at_random(3, 1)));
  Rows few;
  few.add({7, 7}, {1, 2});
  training->step(rows_.unpacked());
  const Tensors before = training.read(Field::kWeight);
  training->step(few.unpacked());
  const Tensors gradients = training.gradients();
  const Tensors after = training.read(Field::kWeight);
  int unrouted = 0;
  for (const auto& [name, values] : gradients) {
    if (name.find("layers.0.block_sparse_moe.experts") == std::string::npos || !is_zero(values)) continue;
    ++unrouted;
    EXPECT_NE(after.at(name), before.at(name)) << name;
  }
  EXPECT_EQ(unrouted, 2 * 3);
  EXPECT_FALSE(training->step(rows_.unpacked()).skipped);
  for (const auto& [name, values] : training.gradients()) EXPECT_FALSE(is_zero(values)) << name;
}

TEST_P(Families, AnEmptyMicroBatchAddsNoBalanceLoss) {
  for (const char* family : {"mixtral", "bert"}) {
    Training whole(model(family));
    Training split(model(family).with(statically({}, 2)));
    const std::vector<Sequence> one = rows_.packed({{3, 4}});
    const StepResult expected = whole->step(one);
    const StepResult result = split->step(one);
    EXPECT_EQ(result.loss, expected.loss);
    EXPECT_EQ(result.balance_loss, expected.balance_loss);
    EXPECT_EQ(beyond_tolerance(split.gradients(), whole.gradients(), 1e-6), "");
  }
}

TEST_P(Families, ARowLongerThanTheLearnedPositionsIsRefused) {
  Recipe recipe = model("gpt2");
  EXPECT_THAT([&] { read_model_config(recipe.weights).check_sequence_length(209); },
              IsRefused("--seq-len is 209", "208"));
  recipe.step.sequence_length = 209;
  Training training(recipe);
  EXPECT_THAT([&] { training->step(Rows::random({209}, 1).unpacked()); }, IsRefused("209 tokens", "208 positions"));
}

}  // namespace
}  // namespace spillway::test
