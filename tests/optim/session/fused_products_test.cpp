// Dense products that take adapters and gating along, against the same model with an op for each.

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "tests/support/hopper_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

constexpr const char* kGates = "linear and gating";
constexpr const char* kGatesBack = "input and gating gradient";
constexpr const char* kAdapts = "linear with lora";
constexpr const char* kAdaptsBack = "input gradient with lora";

struct Case {
  std::string name;
  std::set<std::string> fused_ops;
  std::function<void(Recipe&)> change = [](Recipe&) {};
};

auto training_only(const std::string& part) {
  return [=](Recipe& recipe) {
    recipe.graph.is_frozen = [=](const std::string& tensor) { return tensor.find(part) == std::string::npos; };
  };
}

auto with_lora(const Lora& lora, Codes codes = Codes::kPlain) {
  return [=](Recipe& recipe) {
    recipe.config.lora = lora;
    training_only("lora_")(recipe);
    recipe.graph.codes_of = [=](const std::string&) { return codes; };
  };
}

std::vector<Case> cases() {
  const std::set<std::string> all = {kGates, kGatesBack, kAdapts, kAdaptsBack};
  return {
      {"in full", {kGates, kGatesBack}},
      {"the last MLP's end", {kGates}, training_only("1.mlp.down_proj")},
      {"the embedding", {kGates, kGatesBack}, training_only("embed_tokens")},
      {"half of a gate", {}, training_only("up_proj")},
      {"biases in the MLP", {}, [](Recipe& recipe) { recipe.config.mlp_bias = true; }},
      {"adapters", all, with_lora({.rank = 8, .alpha = 12})},
      {"unlike adapters", all,
       with_lora({.rank = 8, .alpha = 4, .targets = {"down_proj=64:3", "up_proj=24", "v_proj"}})},
      {"adapters over codes", all, with_lora({.rank = 16, .alpha = 32}, Codes::kFp8)},
      {"adapters with dropout", {kAdapts}, with_lora({.rank = 8, .alpha = 8, .dropout = 0.2})},
      {"adapters of an odd rank", {}, with_lora({.rank = 3, .alpha = 6})},
  };
}

class Fusion : public HopperTest {
 protected:
  static Recipe recipe_of(const Case& of, const StateFormat& format) {
    Recipe recipe = Recipe{GetParam()}.with(format);
    recipe.config.hidden = 64;
    recipe.config.intermediate = 192;
    recipe.config.head_size = 32;
    recipe.config.rope_frequencies.assign(16, 0.1F);
    recipe.config.init_deviation = 0.05F;
    recipe.config.output_bias = recipe.config.mlp_bias = false;
    recipe.step.chunk_size.reset();
    of.change(recipe);
    return recipe;
  }

  static void start(Training& training) { training.load_weights(with_grown_adapters(training.read(Field::kWeight))); }

  static std::set<std::string> fused_ops(Training& training) {
    std::set<std::string> names;
    for (const Task& task : training->plan().schedule.program.tasks) {
      for (const char* name : {kGates, kGatesBack, kAdapts, kAdaptsBack}) {
        if (task.op->name() == name) names.insert(name);
      }
    }
    return names;
  }
};
ON_EACH_BACKEND(Fusion);

TEST_P(Fusion, GivesTheLossAndGradientsOfTheOpsThatItReplaces) {
  const Rows rows = Rows::random({9, 15, 24, 1, 17}, 3);
  const std::vector<Sequence> sequences = rows.packed({{0, 1}, {2}, {3, 4}});
  for (const Case& of : cases()) {
    SCOPED_TRACE(of.name);
    Recipe recipe = recipe_of(of, {on_gpu() ? DType::kBf16 : DType::kFp32, DType::kFp32});
    Training fused(recipe.with(at_random(of.name.size(), 2)));
    recipe.graph.fused_products = false;
    Training apart(recipe);
    EXPECT_EQ(fused_ops(fused), of.fused_ops);
    EXPECT_THAT(fused_ops(apart), testing::IsEmpty());
    start(fused);
    start(apart);
    EXPECT_NEAR(fused->forward(sequences).loss / apart->forward(sequences).loss, 1, on_gpu() ? 1e-3 : 1e-6);
    fused->step(sequences);
    apart->step(sequences);
    EXPECT_EQ(beyond_tolerance(fused.gradients(), apart.gradients(), on_gpu() ? 0.03 : 1e-5), "");
  }
}

TEST_P(Fusion, NoPlacementOrRecomputationChangesABit) {
  uint64_t seed = 0;
  for (const Case& of : cases()) {
    for (const int64_t slice_tokens : {0, 32}) {
      const auto outcome_with = [&](const Placer& place) {
        Training training(recipe_of(of, {DType::kBf16, DType::kBf16}).with([&](const Workload& workload) {
          Placement placement = place(workload);
          for (ActivationPlan& block : placement.blocks) block.slice_tokens = slice_tokens;
          placement.blocks[1].drops_output = placement.blocks[1].recompute == Recompute::kAll;
          return placement;
        }));
        start(training);
        return outcome(training);
      };
      const Tensors expected = outcome_with(statically({}, 2));
      for (const Placer& place : {at_random(++seed, 2), statically({}, 2, {.recompute = Recompute::kAll})})
        EXPECT_EQ(first_difference(outcome_with(place), expected), "") << of.name << ", " << seed;
    }
  }
}

// So few tokens meet so many weights that they are decoded in several pieces, and a gate's in one all the same.
// Two tokens average no rounding away, so in bf16 the ops apart are the yardstick.
TEST_P(Fusion, TakesCodedWeightsInPieces) {
  const Rows rows = Rows::random({2}, 1);
  const auto gradients = [&](DType type, bool fused) {
    Recipe recipe = recipe_of({.change = with_lora({.rank = 8, .alpha = 8}, Codes::kFp8)}, {type, DType::kFp32});
    recipe.config.hidden = recipe.config.intermediate = 576;
    recipe.config.heads = 8;
    recipe.step = {.batch = 1, .sequence_length = 2, .max_grad_norm = 1};
    recipe.graph.fused_products = fused;
    Training training(recipe);
    EXPECT_EQ(fused_ops(training).size(), fused ? 4 : 0);
    start(training);
    training->step(rows.unpacked());
    return training.gradients();
  };
  const Tensors exact = gradients(DType::kFp32, false);
  EXPECT_EQ(on_gpu() ? "" : beyond_tolerance(gradients(DType::kFp32, true), exact, 1e-4, 1e-7), "");
  const Tensors fused = gradients(DType::kBf16, true);
  const Tensors apart = gradients(DType::kBf16, false);
  for (const auto& [name, values] : exact) {
    if (std::ranges::max(values) < 1e-6F) continue;  // A first token's query has no gradient.
    EXPECT_LT(relative_distance(Table(fused.at(name)), Table(values)),
              2 * relative_distance(Table(apart.at(name)), Table(values)))
        << name;
  }
}

TEST(FusionPlans, OfGpusOnlyHopperFusesAndOnlyInBf16) {
  const auto fuses = [](int card, DType type) {
    DecoderConfig config{64, 64, 64, 1, 2, 2, 64};
    config.rope_frequencies.assign(32, 1);
    const TrainingGraph graph = differentiate(decoder_graph(config, {.type = type, .device = usual_abilities(card)}));
    return std::ranges::any_of(graph.model.nodes(), [](const Node& node) { return node.op->name() == kGates; });
  };
  EXPECT_TRUE(fuses(90, DType::kBf16));
  for (const DType type : {DType::kFp16, DType::kFp32}) EXPECT_FALSE(fuses(90, type));
  for (const int card : {80, 89, 100, 120}) EXPECT_FALSE(fuses(card, DType::kBf16)) << card;
}

}  // namespace
}  // namespace spillway::test
