#include <cmath>
#include <numeric>

#include "models/families/classic.h"
#include "models/families/families.h"
#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

constexpr std::array kGraphs = {gpt2_graph, bert_graph};

struct Rates {
  float embedding, residual, attention;
};

class Dropouts : public BackendTest {
 protected:
  static Recipe with_rates(Graph (*graph)(const ClassicConfig&, GraphOptions), const Rates& rates) {
    const ClassicConfig config{.vocabulary = 50,
                               .hidden = 16,
                               .intermediate = 20,
                               .layers = 2,
                               .heads = 2,
                               .positions = 300,
                               .init_deviation = 0.3F,
                               .embedding_dropout = rates.embedding,
                               .residual_dropout = rates.residual,
                               .attention_dropout = rates.attention};
    Recipe recipe{.backend = GetParam()};
    recipe.step.sequence_length = config.positions;
    recipe.model = [=](const GraphOptions& options) { return graph(config, options); };
    return recipe;
  }

  // The first is longer than one block of the plain attention.
  const Rows rows_ = Rows::random({270, 7, 13}, 1);
};
ON_EACH_BACKEND(Dropouts);

TEST_P(Dropouts, RecomputationGivesTheSameBits) {
  for (const auto graph : kGraphs) {
    for (const StateFormat& format : {StateFormat{}, StateFormat{DType::kBf16, DType::kBf16}}) {
      const Recipe recipe = with_rates(graph, {0.1F, 0.1F, 0.1F}).with(format);
      const Tensors expected = outcome(recipe);
      for (const Recompute level : {Recompute::kCheap, Recompute::kProjections, Recompute::kAll}) {
        EXPECT_EQ(first_difference(outcome(recipe.with(statically({}, 1, {.recompute = level}))), expected), "");
      }
    }
  }
}

// With grouped heads, a window and sinks. The same seed and step give the same masks, so the loss has a slope.
TEST_P(Dropouts, ADecodersAttentionDropoutHasTheGradientOfItsLoss) {
  const auto recipe_with = [](double rate) {
    const Decoder model = families::gpt_oss(Json::parse(
        fmt::format(
            R"({{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 8,
            "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.3,
            "sliding_window": 5, "attention_dropout": {}}})",
            rate),
        "config"));
    Recipe recipe{.backend = GetParam(),
                  .model = [=](const GraphOptions& options) { return model.graph(options, {}); }};
    recipe.session.optimizer.learning_rate = {0};
    return recipe;
  };
  const Rows rows = Rows::random({23, 7}, 1);
  Training training(recipe_with(0.3));
  const Tensors start = training.read(Field::kWeight);
  EXPECT_NE(training->step(rows.unpacked()).loss, Training(recipe_with(0))->step(rows.unpacked()).loss);
  for (const char* tensor : {"q_proj.weight", "k_proj.weight", "v_proj.weight", "sinks"}) {
    const std::string name = std::string("model.layers.0.self_attn.") + tensor;
    const std::vector<float> gradient = training.gradients().at(name);
    const double norm = std::sqrt(std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0));
    const auto loss_at = [&](double distance) {
      std::vector<float> moved = start.at(name);
      for (size_t i = 0; i < moved.size(); ++i) moved[i] += static_cast<float>(distance * gradient[i] / norm);
      Training other(recipe_with(0.3));
      other.load_weights({{name, moved}});
      return other->step(rows.unpacked()).loss;
    };
    EXPECT_NEAR((loss_at(0.01) - loss_at(-0.01)) / 0.02 / norm, 1, 0.01) << name;
  }
}

TEST_P(Dropouts, MasksFollowTheSeedAndTheStepButNotTheMicroBatch) {
  for (const Rates& rates : {Rates{0.1F, 0, 0}, Rates{0, 0.1F, 0}, Rates{0, 0, 0.1F}}) {
    Recipe recipe = with_rates(gpt2_graph, rates);
    recipe.session.optimizer.learning_rate = {0};
    Training training(recipe);
    const double first = training->step(rows_.unpacked()).loss;
    const Tensors gradients = training.gradients();
    EXPECT_NE(training->step(rows_.unpacked()).loss, first);

    Training whole(recipe.with(statically({}, 3)));
    EXPECT_NEAR(whole->step(rows_.unpacked()).loss, first, 1e-6);
    EXPECT_EQ(beyond_tolerance(whole.gradients(), gradients, 2e-5, 2e-8), "");
    recipe.session.seed = 1;
    EXPECT_NE(Training(recipe)->step(rows_.unpacked()).loss, first);
  }
}

TEST_P(Dropouts, EvaluationHasNone) {
  for (const auto graph : kGraphs) {
    const PassResult evaluation = Training(with_rates(graph, {0.5F, 0.5F, 0.5F}))->forward(rows_.unpacked());
    const double loss = Training(with_rates(graph, {}))->step(rows_.unpacked()).loss;
    EXPECT_NEAR(evaluation.loss / static_cast<double>(evaluation.counts.targets), loss, 1e-6);
  }
}

// The loss under the first step's masks changes along each tensor's gradient at the rate of that gradient's norm.
TEST_P(Dropouts, GradientsMatchFiniteDifferences) {
  constexpr double kStride = 0.02;
  for (const auto graph : kGraphs) {
    Recipe recipe = with_rates(graph, {0.3F, 0.3F, 0.3F}).with(statically({}, 3));
    recipe.session.optimizer.learning_rate = {0};
    Training training(recipe);
    training->step(rows_.unpacked());
    const Tensors gradients = training.gradients();
    const Tensors weights = training.read(Field::kWeight);
    int checked = 0;
    for (const auto& [name, gradient] : gradients) {
      const Table row(gradient);
      const double norm = std::sqrt(product(row, row.transposed())(0, 0));
      if (norm < 0.005 || gradient.size() < 100 || name.find(".1.") != std::string::npos) continue;
      double difference = 0;
      for (const double sign : {1, -1}) {
        Tensors moved = weights;
        for (size_t i = 0; i < gradient.size(); ++i)
          moved[name][i] += static_cast<float>(sign * kStride * gradient[i] / norm);
        training->restore({});
        training.load_weights(moved);
        difference += sign * training->step(rows_.unpacked()).loss;
      }
      EXPECT_NEAR(difference / (2 * kStride) / norm, 1, 0.005) << name;
      ++checked;
    }
    EXPECT_GE(checked, 6);
  }
}

}  // namespace
}  // namespace spillway::test
