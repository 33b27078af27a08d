#include <gmock/gmock.h>

#include <algorithm>

#include "runtime/kernels/basic.h"
#include "runtime/ops/ops.h"
#include "tests/support/backend_test.h"
#include "tests/support/tiny_schedule.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Mesh, TensorRanksAreNeighboursAndStagesLieFarthestApart) {
  int rank = 0;
  for (int stage = 0; stage < 2; ++stage) {
    for (int replica = 0; replica < 3; ++replica) {
      for (int part = 0; part < 4; ++part) {
        const Mesh mesh({24, 4, 2}, rank++);
        EXPECT_EQ(mesh.size(Group::kData), 3);
        EXPECT_EQ(std::tuple(mesh.coordinate(Group::kPipeline), mesh.coordinate(Group::kData),
                             mesh.coordinate(Group::kTensor)),
                  std::tuple(stage, replica, part));
      }
    }
  }
  EXPECT_EQ(Mesh().ranks(), 1);
}

TEST(Mesh, RefusesRanksThatDoNotMakeAGrid) {
  EXPECT_THAT([] { Mesh({6, 4, 1}, 0); }, ThrowsMessage<Refusal>(HasSubstr("6 ranks")));
  EXPECT_THROW(Mesh({4, 0, 1}, 0), Refusal);
  EXPECT_THROW(Mesh({4, 2, 2}, 4), Refusal);
}

TEST(Sharding, TheTwoKindsOfEqualHaveDifferentGradients) {
  EXPECT_EQ(gradient_sharding(Sharding::kReplicated), Sharding::kReplicated);
  EXPECT_EQ(gradient_sharding(Sharding::kShared), Sharding::kPartial);
  EXPECT_EQ(gradient_sharding(Sharding::kColumns), Sharding::kColumns);
  EXPECT_EQ(product_sharding(Sharding::kShared, Sharding::kRows), Sharding::kColumns);
  EXPECT_EQ(product_sharding(Sharding::kColumns, Sharding::kColumns), Sharding::kPartial);
  EXPECT_THAT([] { product_sharding(Sharding::kReplicated, Sharding::kRows); },
              ThrowsMessage<Error>(HasSubstr("redistribute")));
  EXPECT_THROW(product_sharding(Sharding::kPartial, Sharding::kReplicated), Error);
}

TEST(Graph, OnOneRankEveryShardingVanishes) {
  Graph graph({});
  const ValueId x = ops::embedding(graph, graph.parameter({"table", {8, 4}}, {}, Sharding::kRows));
  EXPECT_EQ(graph.redistribute(x, Sharding::kShared), x);
  EXPECT_EQ(graph.nodes().size(), 1);
}

TEST(Graph, FusedTensorsSplitWhereFrozenMeetsTrainable) {
  Graph graph({.is_frozen = [](const std::string& name) { return name == "c"; }});
  graph.fused_parameters({{"a", {2, 4}}, {"b", {3, 4}}, {"c", {7, 4}}, {"d", {1, 4}}}, {}, Sharding::kReplicated);
  std::vector<std::pair<int64_t, bool>> found;
  for (const Parameter& parameter : graph.parameters()) found.emplace_back(parameter.rows, parameter.trainable);
  EXPECT_EQ(found, (decltype(found){{5, true}, {7, false}, {1, true}}));
  EXPECT_EQ(graph.tensors().size(), 4);
}

TEST(Graph, RejectsWidthsThatDoNotMatch) {
  Graph graph({});
  const ValueId x = ops::embedding(graph, graph.parameter({"table", {8, 4}}, {}));
  EXPECT_THAT(
      [&] {
        ops::linear(graph, x, {"y", {graph.parameter({"w", {6, 5}}, {})}});
      },
      ThrowsMessage<Error>(HasSubstr("w is 5 wide")));
  EXPECT_THROW(ops::add(graph, x, ops::linear(graph, x, {"y", {graph.parameter({"v", {6, 4}}, {})}})), Error);
  EXPECT_THROW(ops::attention(graph, x, {2, 1, 2}), Error);
}

TEST(Autodiff, SaysWhyAModelCannotBeTrained) {
  const auto train = [](bool frozen, const std::function<void(Graph&, ValueId, ValueId)>& finish) {
    return [=] {
      Graph graph({.is_frozen = [=](const std::string&) { return frozen; }});
      const ValueId table = graph.parameter({"table", {8, 4}}, {});
      finish(graph, ops::embedding(graph, table), table);
      const TrainingStep step(std::move(graph), {.sequence_length = 4});
      step.program(statically({})(step));
    };
  };
  const auto with_no_derivative = [](Graph& graph, ValueId x, ValueId table) {
    const ValueId y = graph.activation("y", 4, Sharding::kReplicated);
    graph.add_node({std::make_shared<LambdaOp>(), {x}, {y}});
    ops::head_loss(graph, y, table);
  };
  const auto with_a_spare_weight = [](Graph& graph, ValueId x, ValueId table) {
    graph.parameter({"spare", {4}}, {});
    ops::head_loss(graph, x, table);
  };
  EXPECT_THAT(train(true, [](Graph& graph, ValueId x, ValueId table) { ops::head_loss(graph, x, table); }),
              ThrowsMessage<Refusal>(HasSubstr("nothing to train")));
  EXPECT_THAT(train(false, [](Graph&, ValueId, ValueId) {}), ThrowsMessage<Error>(HasSubstr("end in its loss")));
  EXPECT_THAT(train(false, with_no_derivative), ThrowsMessage<Error>(HasSubstr("lambda has no derivative")));
  EXPECT_THAT(train(false, with_a_spare_weight), ThrowsMessage<Refusal>(HasSubstr("does not depend on spare")));
}

// A user's op with a derivative of its own.
class Twice final : public Op {
 public:
  std::string_view name() const override { return "twice"; }
  void run(const Launch& launch) const override {
    launch.kernels.of<BasicKernels>().add(launch[0], launch[0], launch[1]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId gradient = backward.gradient_like(node.inputs[0]);
    backward.add_node({node.op, {backward.take(node.outputs[0])}, {gradient}});
    backward.give(node.inputs[0], gradient);
  }
};

// Values and weights that are used several times, also by ops whose derivatives work in place, and a dead branch.
Graph tangled_model(const GraphOptions& options) {
  Graph graph(options);
  const Initializer random{0, 0.4F};
  const ValueId table = graph.parameter({"table", {10, 6}}, random);
  const ValueId square = graph.parameter({"square", {6, 6}}, random);
  const ValueId gain = graph.parameter({"gain", {6}}, {1, 0.2F});
  const ValueId x = ops::embedding(graph, table);

  graph.begin_block("first");
  const ValueId wide = ops::linear(
      graph, ops::rms_norm(graph, x, gain, 0.1F),
      {"wide", {graph.parameter({"up", {6, 6}}, random), square}, {graph.parameter({"bias", {12}}, random)}});
  const ValueId narrow = ops::linear(graph, wide, {"narrow", {graph.parameter({"down", {6, 12}}, random)}, {}, x});
  ops::linear(graph, narrow, {"unused", {square}});
  const ValueId sum = ops::add(graph, ops::glu(graph, wide), narrow);

  graph.begin_block("second");
  const AttentionShape shape{1, 1, 2};
  const ValueId turned = ops::rope(graph, ops::linear(graph, sum, {"again", {square}, {}, sum}), shape, {{0.7F}});
  const ValueId doubled = graph.activation("doubled", 6, Sharding::kReplicated);
  graph.add_node({std::make_shared<Twice>(), {ops::add(graph, ops::add(graph, x, x), turned)}, {doubled}});
  ops::head_loss(graph, ops::rms_norm(graph, doubled, gain, 0.1F), table);
  return graph;
}

class Derivatives : public BackendTest {};
ON_EACH_BACKEND(Derivatives);

TEST_P(Derivatives, OfATangledGraphMatchFiniteDifferences) {
  Recipe recipe{.backend = GetParam(), .model = tangled_model, .delayed = false};
  recipe.session.optimizer.learning_rate.peak = 0;
  const Rows rows = Rows::random({9, 14}, 1, 0, 10);
  Training training(recipe);
  training->step(rows.unpacked());
  const Tensors gradients = training.gradients();

  Tensors slopes = gradients;
  for (const auto& [name, start] : training.read(Field::kWeight)) {
    for (size_t i = 0; i < start.size(); ++i) {
      const auto loss_at = [&, name = name, values = start](float change) {
        Tensors moved = {{name, values}};
        moved[name][i] += change;
        training.load_weights(moved);
        return training->forward(rows.unpacked()).loss / 21;
      };
      slopes[name][i] = static_cast<float>((loss_at(2e-3F) - loss_at(-2e-3F)) / 4e-3);
    }
    training.load_weights({{name, start}});
  }
  EXPECT_EQ(beyond_tolerance(gradients, slopes, 5e-3), "");

  for (int seed = 0; seed < 8; ++seed) {
    Training placed(recipe.with(at_random(seed)));
    placed->step(rows.unpacked());
    EXPECT_EQ(first_difference(placed.gradients(), gradients), "") << "placement " << seed;
  }
}

}  // namespace
}  // namespace spillway::test
