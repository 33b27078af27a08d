#include "models/layers/delta_net.h"

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/graph/autodiff.h"
#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

// The gates of the first share the others' product, and those of the second have their own.
constexpr DeltaNet kSmall{2, 4, 8, 6, 4, 1e-3F};
constexpr DeltaNet kWide{1, 3, 128, 128, 4, 1e-6F};

Graph two_layers(const DeltaNet& shape, const GraphOptions& options) {
  Decoder decoder{.vocabulary = 50, .hidden = 16, .layers = 2, .init_deviation = 0.3F};
  decoder.define = [&](const Decoder& model, DecoderGraph& graph) {
    ValueId x = graph.embed();
    for (int index = 0; index < model.layers; ++index) {
      const Layers layer = graph.begin_layer(index);
      x = delta_net(layer.within("linear_attn"), layer.rms_norm("input_layernorm", x, 1e-6F), shape, x);
    }
    graph.predict(x);
  };
  return decoder.graph(options, {});
}

class DeltaLayer : public BackendTest {
 protected:
  static Recipe recipe_of(const DeltaNet& shape) {
    Recipe recipe{.backend = GetParam()};
    recipe.model = [=](const GraphOptions& options) { return two_layers(shape, options); };
    return recipe;
  }

  static Tensors gradients(const Recipe& recipe, const std::vector<Sequence>& sequences) {
    Training training(recipe);
    training->step(sequences);
    return training.gradients();
  }

  const Rows rows_ = Rows::random({13, 2, 9}, 1);
};
ON_EACH_BACKEND(DeltaLayer);

TEST_P(DeltaLayer, RecomputationGivesTheSameBits) {
  for (const Recipe& recipe :
       {recipe_of(kSmall), recipe_of(on_gpu() ? kWide : kSmall).with({DType::kBf16, DType::kBf16})}) {
    const Tensors expected = outcome(recipe);
    for (const Recompute level : {Recompute::kCheap, Recompute::kProjections, Recompute::kAll}) {
      EXPECT_EQ(first_difference(outcome(recipe.with(statically({}, 1, {.recompute = level}))), expected), "");
    }
  }
}

TEST_P(DeltaLayer, PackedRowsDoNotMeet) {
  const Recipe recipe = recipe_of(kSmall);
  EXPECT_EQ(beyond_tolerance(gradients(recipe, rows_.packed({{0, 1, 2}})), gradients(recipe, rows_.unpacked()), 1e-4),
            "");
}

TEST_P(DeltaLayer, AnyTensorTrainsAloneAsAmongAll) {
  for (const DeltaNet& shape : {kSmall, DeltaNet{1, 3, 8, 8, 2, 1e-3F}}) {
    Recipe recipe = recipe_of(shape);
    recipe.session.optimizer.learning_rate = {0};
    const Tensors all = gradients(recipe, rows_.unpacked());
    for (const char* tensor :
         {"A_log", "dt_bias", "conv1d.weight", "norm.weight", "in_proj_a.weight", "in_proj_z.weight"}) {
      const std::string name = std::string("model.layers.0.linear_attn.") + tensor;
      recipe.graph.is_frozen = [&](const std::string& other) { return other != name; };
      EXPECT_EQ(beyond_tolerance(gradients(recipe, rows_.unpacked()), {{name, all.at(name)}}, 1e-4), "") << name;
    }
  }
}

std::shared_ptr<const Op> op_named(std::string_view name, const DeltaNet& shape, const GraphOptions& options) {
  const TrainingGraph graph = differentiate(two_layers(shape, options));
  for (const std::vector<Node>* nodes : {&graph.model.nodes(), &graph.backward}) {
    for (const Node& node : *nodes) {
      if (node.op->name() == name) return node.op;
    }
  }
  fail("the model has no {}", name);
}

TEST(DeltaPaths, ThePlainKernelsOnAGpuAreNamedAndPriced) {
  const GraphOptions gpu{.type = DType::kBf16, .device = usual_abilities(86)};
  const auto chunked = op_named("delta rule", kWide, gpu);
  const auto plain = op_named("delta rule", kWide, {.device = gpu.device});
  EXPECT_EQ(chunked->slow_path(), "");
  EXPECT_EQ(op_named("delta rule", kWide, {})->slow_path(), "");
  EXPECT_EQ(plain->slow_path(), "Gated DeltaNet goes a token at a time, since no chunked kernel takes fp32");
  EXPECT_TRUE(op_named("delta rule", kSmall, gpu)->slow_path().ends_with("keys of 8"));
  EXPECT_GT(plain->cost({{8192, 2048}}).bytes, 20 * chunked->cost({{8192, 2048}}).bytes);
}

TEST(DeltaPaths, TheWorkspaceDoesNotGrowWithTheRow) {
  const auto op = op_named("delta rule gradient", {16, 32, 128, 128, 4, 1e-6F},
                           {.type = DType::kBf16, .device = usual_abilities(90)});
  EXPECT_EQ(op->workspace_bytes({{131072, 131072}}), op->workspace_bytes({{32768, 32768}}));
}

TEST(DeltaPaths, SizesThatMakeNoLayerAreRefused) {
  EXPECT_THROW(two_layers({2, 3, 8, 8, 4, 1e-6F}, {}), Refusal);
  EXPECT_THROW(two_layers({2, 4, 8, 8, 65, 1e-6F}, {}), Refusal);
}

}  // namespace
}  // namespace spillway::test
