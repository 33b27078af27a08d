// What a session computes: against transformers, and against itself with the batch cut another way.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "tests/support/backend_test.h"
#include "tests/support/expected.h"
#include "tests/support/files.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr const char* kEmbedding = "model.embed_tokens.weight";

class Sessions : public BackendTest {
 protected:
  static Recipe small() { return {.backend = GetParam()}; }
  static Recipe model(const std::string& name) { return Recipe::of_fixture(GetParam(), name); }

  const Rows rows_ = Rows::of_fixtures();
};
ON_EACH_BACKEND(Sessions);

TEST_P(Sessions, EveryFamilyMatchesTransformersOverThreeSteps) {
  for (const char* family : {"llama", "mistral", "qwen2", "qwen3"}) {
    for (const Placer& placer : {statically({}, 8), at_random(1, 3)}) {
      SCOPED_TRACE(family);
      const Tensors expected = expected_of(family, "");
      Training training(model(family).with(placer));
      for (int step = 0; step < 3; ++step) {
        const StepResult result = training->step(rows_.unpacked());
        EXPECT_NEAR(result.loss, expected.at("losses")[step], 1e-5);
        EXPECT_NEAR(result.gradient_norm / expected.at("grad_norms")[step], 1, 1e-5);
        if (step > 0) continue;
        EXPECT_EQ(beyond_tolerance(training.gradients(), expected_of(family, "grad/"), kGradientError, kGradientNoise),
                  "");
      }
      EXPECT_EQ(beyond_tolerance(training.read(Field::kWeight), expected_of(family, "adamw/"), 0, 2e-6), "");
    }
  }
}

TEST_P(Sessions, EveryRopeTypeMatchesTransformers) {
  for (const char* rope : {"rope_linear", "rope_llama3", "rope_yarn"}) {
    Training training(model(rope));
    const Tensors expected = expected_of(rope, "");
    for (const float loss : expected.at("losses"))
      EXPECT_NEAR(training->step(rows_.unpacked()).loss, loss, 1e-5) << rope;
  }
}

TEST_P(Sessions, UnevenRowsGiveTheSameGradientsHoweverTheyAreSplit) {
  for (const int micro_batch : {1, 2, 5}) {
    for (const auto& sequences : {rows_.unpacked(), rows_.packed({{7}, {0, 6, 5, 1}, {}, {4, 3, 2}})}) {
      Training training(model("qwen2").with(statically({1, 0.5, 0.5}, micro_batch)));
      const StepResult result = training->step(sequences);
      EXPECT_EQ(result.counts.targets, 391);
      EXPECT_EQ(result.counts.tokens, 458);
      EXPECT_EQ(beyond_tolerance(training.gradients(), expected_of("qwen2", "grad/"), kGradientError, kGradientNoise),
                "")
          << "micro-batches of " << micro_batch << " out of " << sequences.size();
    }
  }
}

TEST_P(Sessions, EachMicroBatchReachesTheEmbeddingAndNoneLeaksIntoTheNextStep) {
  for (const Placer& placer : {statically({}), statically({0, 1, 0}), statically({1, 1, 1}), at_random(2)}) {
    Recipe recipe = small().with(placer);
    recipe.step.batch = 4;
    Training training(recipe);
    for (const int first : {0, 20, 10}) {
      Rows rows;
      for (int id = first; id < first + 8; id += 2) rows.add({id, id + 1, 49}, {0, 1, 2});
      training->step(rows.unpacked());
      const std::vector<float> gradient = training->gradient(kEmbedding);
      for (int id = 0; id < 50; ++id) {
        const auto zeros = std::ranges::count(std::span(gradient).subspan(id * 24, 24), 0.0F);
        EXPECT_EQ(zeros, id >= first && id < first + 8 ? 0 : 24) << "id " << id << " in the step from " << first;
      }
    }
  }
}

TEST_P(Sessions, AnyNormCountsEachElementOnceAndClipsTheUpdate) {
  const Table gradients = joined(expected_of("qwen2", "grad/"));  // Its embedding is tied.
  for (const double p : {1.0F, 3.0F, INFINITY}) {
    double norm = 0;
    for (const double g : gradients.values)
      norm = std::isinf(p) ? std::max(norm, std::abs(g)) : norm + std::pow(std::abs(g), p);
    if (!std::isinf(p)) norm = std::pow(norm, 1 / p);
    for (const double share : {0.0, 0.25, 2.0}) {
      Recipe recipe = model("qwen2").with(StateFormat{.moments = Moments::kNone}).with(at_random(3, 4));
      recipe.step.norm_type = p;
      recipe.step.max_grad_norm = share * norm;
      recipe.session.optimizer = {.learning_rate = {2}};
      Training training(recipe);
      Table expected = joined(training.read(Field::kWeight));
      expected.add_at(0, 0, gradients, share == 0.25 ? -0.5 : -2);
      EXPECT_NEAR(training->step(rows_.unpacked()).gradient_norm / norm, 1, 1e-5) << p;
      EXPECT_EQ(mismatch(joined(training.read(Field::kWeight)), expected, {.absolute = 2e-6}), "") << p;
    }
  }
}

TEST_P(Sessions, PartsOfFusedTensorsCanBeFrozen) {
  const std::vector<std::vector<std::string>> choices = {{"k_proj", "gate_proj.weight", "up_proj.bias"},
                                                         {"q_proj.weight", "v_proj", "q_norm", "lm_head", "layernorm"},
                                                         {"embed_tokens", "layers.0", "k_norm"},
                                                         {"model."}};
  for (const char* family : {"llama", "qwen3"}) {
    for (const std::vector<std::string>& words : choices) {
      SCOPED_TRACE(family + (" without " + words[0]));
      Recipe recipe = model(family).with(at_random(words.size(), 4));
      recipe.graph.is_frozen = [&](const std::string& name) {
        return std::ranges::any_of(words, [&](const std::string& word) { return name.find(word) != name.npos; });
      };
      Training training(recipe);
      const Tensors before = training.read(Field::kWeight);
      training->step(rows_.unpacked());
      Tensors expected = expected_of(family, "grad/");
      std::erase_if(expected, [&](const auto& entry) { return recipe.graph.is_frozen(entry.first); });
      EXPECT_EQ(beyond_tolerance(training.gradients(), expected, kGradientError, kGradientNoise), "");
      for (const auto& [name, values] : training.read(Field::kWeight)) {
        EXPECT_EQ(values == before.at(name), recipe.graph.is_frozen(name)) << name;
      }
    }
  }
}

// Heads of 64 and rows of 128 take the GPU's fused attention, which a deterministic run leaves out in part.
TEST_P(Sessions, SixteenBitRunsStayCloseToFp32) {
  Recipe recipe = small().with(statically({1, 0.5, 0.5}, 2));
  recipe.deterministic = false;
  recipe.config.hidden = 64;
  recipe.config.heads = 2;
  recipe.config.kv_heads = 1;
  recipe.config.head_size = 64;
  recipe.config.init_deviation = 0.05F;
  recipe.config.windows = {0, 40};
  recipe.config.rope_frequencies.resize(32, 0.01F);
  recipe.step.batch = 4;
  recipe.step.sequence_length = 128;
  recipe.session.optimizer = {.learning_rate = {1e-3}, .epsilon = 1e-4};
  const Rows rows = Rows::random({128, 128, 1, 70, 33, 90}, 1);
  const std::vector<Sequence> sequences = rows.packed({{0}, {1}, {2, 3, 4}, {5}});
  for (const StateFormat& format : {StateFormat{DType::kBf16, DType::kBf16}, StateFormat{DType::kBf16, DType::kFp32},
                                    StateFormat{DType::kFp16, DType::kFp16}}) {
    Training wide(recipe);
    Training narrow(recipe.with(format));
    for (int step = 0; step < 3; ++step) {
      SCOPED_TRACE(fmt::format("{}, step {}", describe(format), step + 1));
      EXPECT_NEAR(narrow->step(sequences).loss, wide->step(sequences).loss, roundoff(format.weights));
      const Tensors gradients = narrow.gradients();
      for (const auto& [name, values] : wide.gradients()) {
        EXPECT_LT(relative_distance(Table(gradients.at(name)), Table(values)), 10 * roundoff(format.weights)) << name;
      }
    }
  }
}

TEST_P(Sessions, EvaluationGivesTheLossOfTheUpdatedWeights) {
  const Tensors expected = expected_of("llama", "");
  for (const Placer& placer : {statically({}, 8), statically({1, 1, 1}), at_random(4, 3)}) {
    Training training(model("llama").with(placer));
    std::vector<Sequence> twice = rows_.unpacked();
    for (const Sequence& sequence : rows_.unpacked()) twice.push_back(sequence);
    for (const float loss : expected.at("losses")) {
      const PassResult evaluation = training->forward(twice);
      EXPECT_EQ(evaluation.counts.targets, 2 * 391);
      EXPECT_NEAR(evaluation.loss / (2 * 391), loss, 1e-5);
      EXPECT_NEAR(training->step(rows_.unpacked()).loss, loss, 1e-5);
    }
    EXPECT_EQ(training->forward({}).loss, 0);
  }
}

// Makes the gradient of any micro-batch that holds id 49 not finite, and returns the weights that mend it.
Tensors spoil(Training& training) {
  const Tensors good = {{kEmbedding, training.read(Field::kWeight).at(kEmbedding)}};
  Tensors bad = good;
  bad[kEmbedding].back() = INFINITY;
  training.load_weights(bad);
  return good;
}

Rows rows_with_one_bad(int which) {
  Rows rows;
  for (int row = 0; row < 3; ++row) rows.add({1, row == which ? 49 : 2, 3}, {1, 2, 3});
  return rows;
}

TEST_P(Sessions, OneBadMicroBatchSkipsTheWholeStep) {
  for (const DType type : {DType::kBf16, DType::kFp16}) {
    for (int bad = 0; bad < 3; ++bad) {
      Recipe recipe = small().with(StateFormat{type, type}).with(at_random(5 + bad));
      recipe.session.optimizer.learning_rate = {1e-2, LearningRateShape::kConstant, 4};
      Training training(recipe);
      const Rows rows = rows_with_one_bad(bad);
      EXPECT_FALSE(training->step(rows.unpacked()).skipped);
      const Tensors before = training.state();
      const Tensors good = spoil(training);
      const StepResult skipped = training->step(rows.unpacked());
      EXPECT_TRUE(skipped.skipped);
      EXPECT_FALSE(std::isfinite(skipped.gradient_norm));
      training.load_weights(good);
      EXPECT_EQ(first_difference(training.state(), before), "");

      const StepResult next = training->step(rows.unpacked());
      EXPECT_FALSE(next.skipped);
      EXPECT_EQ(next.learning_rate, skipped.learning_rate);
      EXPECT_EQ(next.loss_scale, type == DType::kFp16 ? 128 : 1);
      EXPECT_EQ(training->progress().steps, 3);
      EXPECT_EQ(training->progress().updates, 2);
    }
  }
}

TEST_P(Sessions, ALossScaleThatOverflowsBacksOffUntilItFits) {
  Recipe recipe = small().with(StateFormat{DType::kFp16, DType::kFp16});
  recipe.session.loss_scale = 0x1p24;
  Training training(recipe);
  const Rows rows = Rows::random({9, 9}, 1);
  StepResult result = training->step(rows.unpacked());
  EXPECT_TRUE(result.skipped);
  while (result.skipped) result = training->step(rows.unpacked());
  EXPECT_EQ(result.loss_scale, std::ldexp(1, static_cast<int>(25 - training->progress().steps)));
  EXPECT_NEAR(result.gradient_norm / Training(small())->step(rows.unpacked()).gradient_norm, 1, 5e-3);
}

TEST_P(Sessions, TwentySkipsInARowAtTheLeastScaleEndTheRun) {
  Recipe recipe = small().with(StateFormat{DType::kFp16, DType::kFp16});
  recipe.session.loss_scale = 4;
  Training training(recipe);
  spoil(training);
  const Rows rows = rows_with_one_bad(0);
  for (int step = 0; step < 2 + 19; ++step) ASSERT_TRUE(training->step(rows.unpacked()).skipped);
  EXPECT_THAT([&] { training->step(rows.unpacked()); }, ThrowsMessage<Error>(HasSubstr("20 steps in a row")));
}

TEST_P(Sessions, WithNoBarrierToSkipAtABadStepEndsTheRun) {
  Recipe recipe = small().with(StateFormat{DType::kBf16, DType::kBf16});
  recipe.step.max_grad_norm = 0;
  Training training(recipe);
  spoil(training);
  EXPECT_THAT([&] { training->step(rows_with_one_bad(1).unpacked()); },
              ThrowsMessage<Error>(HasSubstr("step 1 has a gradient that is not finite")));
}

TEST_P(Sessions, ARefusedBatchChangesNothing) {
  Training training(small());
  Rows rows = Rows::random({13, 13, 1}, 1);
  rows.add({1, 50}, {1, 2});
  rows.add({1, 2}, {1, -7});
  rows.add({1, 2}, {1});
  const std::vector<std::pair<std::vector<Sequence>, std::string>> cases = {
      {rows.packed({{0}, {0}, {0}, {0}}), "3 sequences, not 4"},
      {rows.packed({{0, 1}}), "26 tokens"},
      {rows.packed({{2}}), "at least one target"},
      {rows.packed({{0}, {3}}), "token 50"},
      {rows.packed({{4}}), "token -7"},
      {rows.packed({{5}}), "2 ids but 1 labels"}};
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { training->step(bad.first); }, ThrowsMessage<Refusal>(HasSubstr(bad.second)));
  }
  EXPECT_THROW(training->gradient(kEmbedding), Refusal);
  EXPECT_EQ(first_difference(outcome(training), outcome(small())), "");
}

}  // namespace
}  // namespace spillway::test
