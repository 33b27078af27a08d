#include <cmath>

#include "models/families/classic.h"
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
