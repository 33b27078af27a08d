// The rows of tokens that LoRA trains, against training the whole embedding and head.

#include "tests/support/backend_test.h"
#include "tests/support/expected.h"

namespace spillway::test {
namespace {

class TrainedTokens : public BackendTest {
 protected:
  static Recipe whole(bool tied) {
    Recipe recipe{.backend = GetParam()};
    recipe.config.tied_embeddings = tied;
    return recipe;
  }

  Recipe only_rows(bool tied) const {
    Recipe recipe = whole(tied);
    recipe.config.lora.tokens = tokens_;
    recipe.graph.is_frozen = [](const std::string& name) { return !is_adapter(name); };
    return recipe;
  }

  const std::vector<int32_t> tokens_ = {0, 3, 4, 5, 17, 49};
};
ON_EACH_BACKEND(TrainedTokens);

TEST_P(TrainedTokens, HaveTheLossAndGradientsOfTheTablesRows) {
  const Rows rows = Rows::random({24, 24, 19}, 1);
  for (const bool tied : {false, true}) {
    Training adapted(only_rows(tied).with(at_random(1, 2)));
    Tensors weights = adapted.read(Field::kWeight);
    Tensors merged = weights;
    const int64_t cols = whole(tied).config.hidden;
    const auto in_table = [&](int64_t index) { return tokens_[index / cols] * cols + index % cols; };
    for (auto& [name, values] : weights) {
      const std::optional<std::string> table = table_changed_by(name);
      for (int64_t i = 0; table && i < std::ssize(values); ++i) {
        values[i] = 0.05F * static_cast<float>((i + std::ssize(name)) % 7 - 3);
        merged.at(*table + ".weight")[in_table(i)] += values[i];
      }
    }
    adapted.load_weights(weights);
    Training reference(whole(tied));
    reference.load_weights(merged);
    EXPECT_NEAR(adapted->step(rows.unpacked()).loss, reference->step(rows.unpacked()).loss, 1e-5);

    const Tensors gradients = adapted.gradients();
    ASSERT_EQ(gradients.size(), tied ? 1 : 2);
    Tensors expected = gradients;
    for (auto& [name, values] : expected) {
      const std::vector<float> of_table = reference.gradients().at(*table_changed_by(name) + ".weight");
      for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = of_table[in_table(i)];
    }
    EXPECT_EQ(beyond_tolerance(gradients, expected, kGradientError, kGradientNoise), "");
  }
}

TEST_P(TrainedTokens, NoPlacementChangesABit) {
  for (const bool tied : {false, true}) {
    const Recipe recipe = only_rows(tied).with(StateFormat{DType::kBf16, DType::kBf16});
    const Tensors expected = outcome(recipe.with(statically({})));
    for (const uint64_t seed : {1, 2}) EXPECT_EQ(first_difference(outcome(recipe.with(at_random(seed))), expected), "");
  }
}

}  // namespace
}  // namespace spillway::test
