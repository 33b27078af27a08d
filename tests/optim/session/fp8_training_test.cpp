#include <algorithm>
#include <cmath>
#include <set>

#include "models/hf/precast_base.h"
#include "models/hf/quantised_base.h"
#include "runtime/ops/fp8_products.h"
#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

class Fp8Training : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped() && on_gpu() && !gpu_abilities().multiplies_fp8())
      GTEST_SKIP() << "this needs compute capability 8.9";
  }
};
ON_EACH_BACKEND(Fp8Training);

// After the first layer, which stays wide, a dense one and one of experts. Every expert is chosen, so that no rounding
// changes a route.
Recipe in_fp8(const std::string& backend, DType gradients = DType::kBf16) {
  Recipe recipe{.backend = backend};
  recipe.config.layers = 3;
  recipe.config.windows = {0, 0, 5};
  recipe.config.hidden = 64;
  recipe.config.intermediate = 48;
  recipe.config.init_deviation = 0.05F;
  recipe.config.qk_norm = false;  // Sharp attention would magnify every rounding.
  recipe.config.experts = {.count = 3, .top_k = 3, .intermediate = 32, .layers = {2}};
  recipe.step.max_grad_norm = 1;
  recipe.step.chunk_size = 16000;
  recipe.graph.fp8_products = true;
  return recipe.with(StateFormat{DType::kBf16, gradients});
}

std::map<std::string, Recipe> variants(const std::string& backend) {
  std::map<std::string, Recipe> all;
  const auto add = [&](const std::string& name, DType gradients = DType::kBf16) -> Recipe& {
    return all[name] = in_fp8(backend, gradients);
  };
  add("16-bit sums");
  add("fp32 sums and biases", DType::kFp32).config.mlp_bias = true;
  add("experts whose gating casts its gradient").config.experts.intermediate = 128;
  add("partly frozen").graph.is_frozen = [](const std::string& name) {
    return name.ends_with("k_proj.weight") || name.ends_with("q_proj.bias") ||
           name.find("experts.1.") != std::string::npos;
  };
  Recipe& adapted = add("adapters over nf4");
  adapted.config.lora = {.rank = 4, .alpha = 8};
  adapted.graph.is_frozen = [](const std::string& name) { return !is_adapter(name); };
  adapted.graph.codes_of = [](const std::string&) { return Codes::kNf4; };
  Recipe& wider = all["adapters that take Spillway's own kernels, and biases"] = adapted;
  wider.config.lora = {.rank = 8, .alpha = 16};
  wider.config.mlp_bias = true;
  return all;
}

// Of three micro-batches, from weights of which none is zero.
Tensors gradients_of(Recipe recipe, bool fp8) {
  recipe.graph.fp8_products = fp8;
  Training training(recipe);
  Tensors adapters = training.read(Field::kWeight);
  std::erase_if(adapters, [](const auto& tensor) { return !is_adapter(tensor.first); });
  for (uint64_t seed = 0; auto& [name, values] : adapters) {
    const Table table = random_table(1, std::ssize(values), DType::kBf16, ++seed, 0.1);
    values.assign(table.values.begin(), table.values.end());
  }
  training.load_weights(adapters);
  const Rows rows = Rows::random({24, 7, 13, 19}, 1);
  training->step(rows.packed({{0}, {1, 2}, {3}}));
  return training.gradients();
}

void expect_near_wide(const Recipe& recipe) {
  const Tensors wide = gradients_of(recipe, false);
  double worst = 0;
  for (const auto& [name, values] : gradients_of(recipe, true)) {
    if (name.ends_with("k_proj.bias") || name.ends_with("c_attn.bias")) continue;  // Zero in theory, at least in part.
    const double distance = relative_distance(Table(values), Table(wide.at(name)));
    EXPECT_LT(distance, 0.25) << name;
    worst = std::max(worst, distance);
  }
  EXPECT_GT(worst, 0.02) << "nothing was rounded to fp8";
}

TEST_P(Fp8Training, GradientsAreNearThoseOfWideProducts) {
  for (const auto& [name, recipe] : variants(GetParam())) {
    SCOPED_TRACE(name);
    expect_near_wide(recipe);
  }
}

TEST_P(Fp8Training, LargeWeightsAreCastInPieces) {
  Recipe recipe = in_fp8(GetParam());
  recipe.config.hidden = 256;
  recipe.config.intermediate = 1600;
  recipe.config.mlp_bias = true;
  recipe.config.init_deviation = 0.01F;
  recipe.config.experts.intermediate = 1600;
  recipe.step.chunk_size = 1 << 20;
  expect_near_wide(recipe);
}

TEST_P(Fp8Training, PlacementAndRecomputationChangeNoBit) {
  for (auto [name, recipe] : variants(GetParam())) {
    recipe.config.experts.top_k = 2;
    const Tensors expected = outcome(recipe);
    for (const Recompute level : {Recompute::kCheap, Recompute::kAll}) {
      EXPECT_EQ(first_difference(outcome(recipe.with(statically({}, 1, {.recompute = level}))), expected), "") << name;
    }
    for (const uint64_t seed : {1, 2})
      EXPECT_EQ(first_difference(outcome(recipe.with(at_random(seed))), expected), "") << name << ", seed " << seed;
  }
}

// Weights below 2^-14 of the largest may be rounded twice, and these have none.
TEST_P(Fp8Training, APrecastBaseChangesNoBit) {
  Recipe recipe = in_fp8(GetParam());
  recipe.config.experts.intermediate = 64;
  recipe.graph.is_frozen = [](const std::string& name) { return name.ends_with("_proj.weight"); };
  Training wide(recipe);
  Tensors weights = wide.read(Field::kWeight);
  for (auto& [name, values] : weights) {
    for (float& value : values) value += std::copysign(1e-3F, value);
  }
  wide.load_weights(weights);

  recipe.graph.codes_of = precast_codes(decoder_graph(recipe.config, recipe.graph));
  ASSERT_TRUE(has_codes(decoder_graph(recipe.config, recipe.graph)));
  Training precast(recipe);
  precast->state().load(Field::kWeight, *with_precast_codes(std::make_shared<TensorsSource>(weights), DType::kBf16));
  EXPECT_EQ(outcome(precast).at("losses and norms"), outcome(wide).at("losses and norms"));
}

TEST(Fp8Plans, NormsDispatchesAndGatingsCastWhatTheyMake) {
  Recipe recipe = in_fp8("cpu").with(statically({}, 3));
  recipe.config.experts.intermediate = 128;
  Training training(recipe);
  std::multiset<std::string_view> names;
  for (const Task& task : training->plan().schedule.program.tasks) {
    if (task.block == 3) names.insert(task.op->name());
  }
  EXPECT_EQ(names.count("norm in fp8"), 1);
  EXPECT_EQ(names.count("dispatch in fp8"), 2);
  EXPECT_EQ(names.count("gating in fp8") + names.count("gating gradient in fp8"), 2);
  EXPECT_EQ(names.count("fp8 cast"), 3);  // Of the attention's result, and of its two products' gradients.
}

TEST(Fp8Plans, AGluWritesOnlyTheCodesThatAreRead) {
  using Results = std::multiset<std::string>;
  const auto results = [](Recompute level, bool biases = false) {
    Recipe recipe = in_fp8("cpu").with(statically({}, 3, {.recompute = level}));
    recipe.config.layers = 2;
    recipe.config.experts = {};
    recipe.config.mlp_bias = biases;
    Training training(recipe);
    Results all;
    for (const Task& task : training->plan().schedule.program.tasks) {
      if (!task.op->name().starts_with("gating") || !task.op->skips_results()) continue;
      std::string written;
      for (size_t i = task.operands.size() / 2; i < task.operands.size(); ++i)
        written += task.operands[i].buffer == kNoBuffer ? '-' : '+';
      all.insert(written);
    }
    return all;
  };
  // The wide result, its codes and their transpose; backward, also the transpose of the forward result's codes.
  for (const Recompute level : {Recompute::kNone, Recompute::kCheap, Recompute::kAll})
    EXPECT_EQ(results(level), (Results{"-+-", "-+++"}));
  // Biases read the wide gradient, which then takes its input's place, so the forward pass makes that transpose.
  EXPECT_EQ(results(Recompute::kNone, true), (Results{"-++", "+++-"}));
}

TEST(Fp8Plans, AdaptersAreWrittenFirstWhereTheProductHasNoOtherAddend) {
  Recipe recipe = variants("cpu").at("adapters over nf4");
  recipe.config.layers = 2;
  recipe.config.experts = {};
  const TrainingGraph graph = differentiate(decoder_graph(recipe.config, recipe.graph));
  std::vector<std::string_view> order;
  for (const Node& node : graph.model.nodes()) {
    if (node.block == 2 && (node.op->name() == "lora" || ops::is_fp8_linear(*node.op)))
      order.push_back(node.op->name());
  }
  // The second product of each half adds the residual.
  EXPECT_EQ(order, (std::vector<std::string_view>{"lora", "fp8 linear", "fp8 linear", "lora", "lora", "fp8 linear",
                                                  "fp8 linear", "lora"}));
}

TEST(Fp8Plans, TheFirstLayerRoutersAndTheHeadStayWide) {
  Recipe recipe = in_fp8("cpu");
  recipe.config.experts.count = 16;
  const Graph graph = decoder_graph(recipe.config, recipe.graph);
  std::vector<int> products(graph.blocks().size());
  for (const Node& node : graph.nodes()) products[node.block] += node.op->cost({.extent = {1, 1}}).in_fp8 ? 1 : 0;
  EXPECT_EQ(products, (std::vector{0, 0, 4, 4, 0}));
}

TEST(Fp8Plans, ProductsOfOddWidthsStayWideAndSaySo) {
  const Graph graph = decoder_graph(small_decoder(), {.fp8_products = true});
  EXPECT_TRUE(std::ranges::any_of(
      graph.nodes(), [](const Node& node) { return node.op->slow_path().find("not in fp8") != std::string::npos; }));
}

TEST(Fp8Plans, OlderGpusAndOtherPrecisionsAreRefused) {
  for (const int card : {89, 90, 100, 120}) EXPECT_NO_THROW(ops::require_fp8(usual_abilities(card), DType::kBf16));
  for (const int card : {80, 86}) EXPECT_THROW(ops::require_fp8(usual_abilities(card), DType::kBf16), Refusal);
  EXPECT_THROW(ops::require_fp8(usual_abilities(90), DType::kFp16), Refusal);
  EXPECT_NO_THROW(ops::require_fp8({}, DType::kFp32));
}

}  // namespace
}  // namespace spillway::test
