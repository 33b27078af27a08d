// Steps that their user puts together from passes, with weights of their own.

#include <gmock/gmock.h>

#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class OpenSteps : public BackendTest {
 protected:
  static Recipe open(Placer placer = statically({})) {
    Recipe recipe{.backend = GetParam(), .place = std::move(placer)};
    recipe.step.open_ended = true;
    return recipe;
  }

  std::span<const Sequence> rows(size_t first, size_t count) const {
    return std::span(sequences_).subspan(first, count);
  }

  const Rows rows_ = Rows::random({20, 9, 24, 2, 17, 11, 6}, 7);
  const std::vector<Sequence> sequences_ = rows_.unpacked();
};
ON_EACH_BACKEND(OpenSteps);

TEST_P(OpenSteps, CallsOfAnySizeGiveTheGradientOfOneStep) {
  Recipe whole{.backend = GetParam()};
  whole.step.batch = 7;
  Training expected(whole);
  const StepResult step = expected->step(sequences_);
  const PassOptions mean{.divisor = static_cast<double>(step.counts.targets)};
  for (const size_t cut : {1, 2, 6}) {
    Training training(open(statically({}, 2)));
    double loss = training->forward_backward(rows(0, cut), mean).loss;
    loss += training->forward_backward(rows(cut, 7 - cut), mean).loss;
    EXPECT_NEAR(loss / mean.divisor, step.loss, 1e-6);
    EXPECT_NEAR(training->update().gradient_norm / step.gradient_norm, 1, 1e-5);
    EXPECT_EQ(beyond_tolerance(training.gradients(), expected.gradients(), 1e-5, 1e-8), "");
  }
}

TEST_P(OpenSteps, NoPlacementAndNoForwardPassInBetweenChangesABit) {
  const auto run = [&](const Recipe& recipe, bool disturbed) {
    Training training(recipe.with({DType::kBf16, DType::kBf16}));
    const auto disturb = [&] { return disturbed ? training->forward(rows(2, 3)).loss : 0; };
    Tensors seen;
    for (const std::vector<size_t>& calls : {std::vector<size_t>{1}, {3, 1, 4}, {1, 1}, {2}}) {
      for (const size_t count : calls) {
        disturb();
        seen["losses"].push_back(static_cast<float>(training->forward_backward(rows(count - 1, count)).loss));
      }
      disturb();
      if (disturbed && calls.size() == 2) training.state();
      seen["norms"].push_back(static_cast<float>(training->update(1e-2).gradient_norm));
    }
    seen.merge(training.state());
    return seen;
  };
  const Tensors expected = run(open(), false);
  for (const uint64_t seed : {1, 2, 3})
    EXPECT_EQ(first_difference(run(open(at_random(seed)), true), expected), "") << seed;
}

TEST_P(OpenSteps, AForwardPassHidesTheUpdateAndSeesItsResult) {
  Training hidden(open(at_random(5)));
  Training plain(open());
  for (Training* training : {&hidden, &plain}) (*training)->step(sequences_);
  plain.state();
  const PassOptions options{.log_probabilities = true};
  EXPECT_EQ(hidden->forward(sequences_, options).log_probabilities,
            plain->forward(sequences_, options).log_probabilities);
}

// The gradient is linear in the weights, so two rows of opposite sign give the difference of their own gradients.
TEST_P(OpenSteps, EachTokenWeighsAsItIsTold) {
  const std::vector<int32_t> ids = {4, 9, 30, 7};
  const std::vector<int32_t> targets = {9, 30, 7, 1};
  const auto gradient = [&](const std::vector<int32_t>& labels, const std::vector<float>& weights) {
    Training training(open());
    const std::vector<Sequence> one = {{Row{ids, labels, nullptr, weights, true}}};
    const PassResult pass = training->forward_backward(one, {.log_probabilities = true});
    double loss = 0;
    for (size_t i = 0; i < ids.size(); ++i) loss -= (weights.empty() ? 1.0 : weights[i]) * pass.log_probabilities[i];
    EXPECT_DOUBLE_EQ(pass.loss, loss);
    training->update();
    return training.gradients();
  };
  Tensors expected = gradient({kIgnoredLabel, 30, kIgnoredLabel, kIgnoredLabel}, {});
  const Tensors last = gradient({kIgnoredLabel, kIgnoredLabel, kIgnoredLabel, 1}, {});
  for (auto& [name, values] : expected) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = 0.5F * values[i] - 2 * last.at(name)[i];
  }
  EXPECT_EQ(beyond_tolerance(gradient(targets, {0, 0.5F, 0, -2}), expected, 1e-5, 1e-7), "");
}

TEST_P(OpenSteps, ARefusedCallChangesNothingAndAnInterruptedOneDropsTheGradients) {
  Training training(open(at_random(4)));
  Training plain(open());
  EXPECT_THAT([&] { training->update(); }, ThrowsMessage<Refusal>(HasSubstr("no gradients")));
  training->forward_backward(rows(3, 2));
  int asked = 0;
  EXPECT_THROW(training->forward_backward(sequences_, {.interrupted = [&] { return ++asked == 3; }}), Interrupted);
  EXPECT_FALSE(training->has_gradients());

  training->forward_backward(rows(0, 2));
  const std::vector<int32_t> ids = {1, 2};
  const std::vector<float> weights = {1, NAN};
  const std::vector<Sequence> bad = {sequences_[0], {Row{ids, ids, nullptr, weights}}};
  EXPECT_THAT([&] { training->forward_backward(bad); }, ThrowsMessage<Refusal>(HasSubstr("finite")));
  EXPECT_THROW(training->update(-1), Refusal);
  training->update();
  plain->forward_backward(rows(0, 2));
  plain->update();
  EXPECT_EQ(first_difference(training.state(), plain.state()), "");
}

TEST_P(OpenSteps, LayerMajorOrderGivesTheSameBitsWithFewerUploads) {
  const auto in_groups_of = [&](int together) {
    Recipe recipe{.backend = GetParam()};
    recipe.config.tied_embeddings = false;
    return recipe.with([=](const Workload& workload) {
      Placement placement = statically({1, 1, 1})(workload);
      placement.order.together = together;
      return placement;
    });
  };
  const auto uploads = [](Training& training) {
    return std::ranges::count(training->plan().schedule.instructions, kUploadStream, &Instruction::stream);
  };
  Training single(in_groups_of(1));
  const Tensors expected = outcome(single);
  for (const int together : {2, 3}) {
    Training grouped(in_groups_of(together));
    EXPECT_EQ(first_difference(outcome(grouped), expected), "") << together;
    EXPECT_LT(uploads(grouped), uploads(single));
  }
}

}  // namespace
}  // namespace spillway::test
