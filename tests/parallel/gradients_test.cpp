// Every layout must compute what one rank does.

#include <algorithm>
#include <cmath>

#include "tests/parallel/layouts.h"
#include "tests/support/recent.h"

namespace spillway::test {
namespace {

using Batches = std::vector<std::vector<Sequence>>;

struct History {
  std::vector<StepResult> steps;
  std::vector<Tensors> gradients;
  Tensors weights;
  double evaluation = 0;
};

History train(const Recipe& recipe, const Batches& batches) {
  Training training(recipe);
  History history;
  for (const std::vector<Sequence>& batch : batches) {
    history.steps.push_back(training->step(batch));
    history.gradients.push_back(recipe.step.max_grad_norm > 0 ? training.gradients() : Tensors{});
  }
  history.evaluation = training->forward(batches.front()).loss;
  history.weights = whole(training, Field::kWeight);
  return history;
}

void expect_like_one_rank(World& world, const Recipe& recipe, const Batches& batches,
                          const std::vector<Layout>& layouts) {
  const History expected = train(recipe, batches);
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(layout.name());
    const History actual = train(layout.of(recipe, world), batches);
    for (size_t step = 0; step < batches.size(); ++step) {
      SCOPED_TRACE(fmt::format("step {}", step + 1));
      const StepResult& result = actual.steps[step];
      EXPECT_EQ(result.counts.targets, expected.steps[step].counts.targets);
      EXPECT_NEAR(result.loss, expected.steps[step].loss, 1e-5);
      EXPECT_NEAR(result.balance_loss.value_or(0), expected.steps[step].balance_loss.value_or(0), 1e-5);
      EXPECT_NEAR(result.gradient_norm / expected.steps[step].gradient_norm, 1, 1e-5);
      EXPECT_EQ(beyond_tolerance(actual.gradients[step], expected.gradients[step], 2e-5, 2e-7), "");
    }
    EXPECT_NEAR(actual.evaluation / expected.evaluation, 1, 1e-5);
    EXPECT_EQ(beyond_tolerance(actual.weights, expected.weights, 0, 1e-5), "");
  }
}

class Layouts : public RanksTest {
 protected:
  // No tensor group divides most of these token counts, and in the second step only one replica has a row.
  const Rows rows_ = Rows::random({23, 7, 1, 13, 19, 2, 5, 9, 11}, 1);
  const Batches batches_ = {rows_.packed({{0}, {1, 2, 3}, {4}, {5, 6}, {7}, {8}}), rows_.packed({{3}}),
                            rows_.packed({{8}, {7}, {6}, {5}, {4}, {3}, {1}, {0}})};
};
ON_EACH_BACKEND(Layouts);

TEST_P(Layouts, ADenseModelWithTiedEmbeddingsAndAnOddVocabulary) {
  run_on(4, [&](World& world) {
    expect_like_one_rank(world, llama(), batches_,
                         {{.zero = 0},
                          {.zero = 1},
                          {.zero = 2},
                          {.zero = 3},
                          {.tp = 4},
                          {.tp = 4, .sp = true},
                          {.pp = 2, .zero = 3},
                          {.tp = 2, .pp = 2, .sp = true}});
    expect_like_one_rank(world, llama(5).with(statically({0.5, 0.5, 0.5}, 2)), batches_,
                         {{.pp = 4}, {.tp = 2, .zero = std::nullopt}});
  });
}

// Each rank's share of these widths suits the products that take adapters and gating along.
TEST_P(Layouts, FusedProducts) {
  run_on(4, [&](World& world) {
    Recipe recipe = llama().with(at_random(1, 2));
    recipe.config.hidden = 64;
    recipe.config.intermediate = 128;
    recipe.config.mlp_bias = false;
    recipe.config.init_deviation = 0.05F;
    for (const int rank : {0, 8}) {
      recipe.config.lora = {.rank = rank, .alpha = 12};
      expect_like_one_rank(world, recipe, batches_, {{.tp = 2, .zero = 3}, {.tp = 2, .pp = 2, .sp = true}});
    }
  });
}

TEST_P(Layouts, ExpertsWithABalanceLoss) {
  run_on(4, [&](World& world) {
    expect_like_one_rank(world, mixtral(), batches_,
                         {{.ep = 2, .zero = 0},
                          {.ep = 4, .zero = 3},
                          {.tp = 2, .sp = true},
                          {.tp = 2, .ep = 2},
                          {.pp = 2, .ep = 2, .zero = 1},
                          {.tp = 2, .pp = 2, .ep = 2, .sp = true}});
  });
}

TEST_P(Layouts, TheRecentFamilies) {
  run_on(4, [&](World& world) {
    for (const std::string name : kRecentModels) {
      SCOPED_TRACE(name);
      std::vector<Layout> layouts = {{.tp = 2, .zero = 3}, {.tp = 2, .pp = 2, .sp = true}};
      if (name.ends_with("moe") || name.ends_with("oss")) layouts.push_back({.tp = 2, .ep = 4});
      if (name.ends_with("gemma4_e")) layouts.push_back({.pp = 4});  // Its inputs and keys pass through stages.
      expect_like_one_rank(world, Recipe::of_fixture(GetParam(), name).with(at_random(1, 2)), {batches_[0]}, layouts);
    }
  });
}

// Four micro-batches a replica, so that the middle section repeats, on streams that pause at random.
TEST_P(Layouts, EveryZeroStageGoesWithAnyPlacement) {
  run_on(4, [&](World& world) {
    for (int zero = 0; zero <= 3; ++zero) {
      Recipe recipe = mixtral().with(at_random(zero + 1));
      recipe.delayed = true;
      expect_like_one_rank(world, recipe, batches_, {{.tp = 2, .ep = 1 + zero % 2, .sp = zero > 1, .zero = zero}});
    }
  });
}

TEST_P(Layouts, SumsBesideComputeChangeNoBit) {
  run_on(4, [&](World& world) {
    for (Recipe recipe : {llama(), mixtral(), classic(gpt2_graph, with_dropout())}) {
      recipe = recipe.with(StateFormat{DType::kBf16, DType::kBf16});
      recipe.delayed = true;
      for (const Layout& layout : {Layout{.tp = 2}, Layout{.tp = 2, .pp = 2, .sp = true}}) {
        SCOPED_TRACE(layout.name());
        const auto weights_with = [&](int prefetch) {
          Recipe placed = layout.of(recipe.with(statically({}, 2, {.prefetch = prefetch})), world);
          placed.tamper = [&](Schedule& schedule) {
            EXPECT_EQ(std::ranges::count(schedule.instructions, kLayerStream, &Instruction::stream) > 0, prefetch > 0);
          };
          return train(placed, batches_).weights;
        };
        EXPECT_EQ(beyond_tolerance(weights_with(2), weights_with(0), 0, 0), "");
      }
    }
  });
}

TEST_P(Layouts, Dropout) {
  run_on(4, [&](World& world) {
    for (const auto graph : {gpt2_graph, bert_graph}) {
      expect_like_one_rank(world, classic(graph, with_dropout()), batches_,
                           {{.tp = 2, .zero = 3}, {.tp = 4, .sp = true}, {.pp = 2}});
    }
  });
}

TEST_P(Layouts, OtherNormsCountEachElementOnceAndNoClippingUpdatesAtOnce) {
  run_on(4, [&](World& world) {
    Recipe recipe = mixtral();
    recipe.config.tied_embeddings = true;
    recipe.step.norm_type = 3;
    recipe.step.max_grad_norm = 0;
    expect_like_one_rank(world, recipe, batches_,
                         {{.zero = 0}, {.ep = 2, .zero = 3}, {.pp = 2, .zero = 1}, {.tp = 2, .pp = 2, .ep = 2}});
    recipe.step.norm_type = INFINITY;
    recipe.step.max_grad_norm = 0.01;
    expect_like_one_rank(world, recipe, batches_, {{.tp = 2, .ep = 2}});
  });
}

TEST_P(Layouts, UnevenRowsOverThreeRanksShareOneDivisor) {
  run_on(3, [&](World& world) {
    const Rows rows = Rows::of_fixtures();
    Recipe recipe = Recipe::of_fixture(GetParam(), "qwen2").with(statically({1, 1, 0.5}, 2));
    EXPECT_EQ(Training(Layout{}.of(recipe, world))->step(rows.unpacked()).counts.targets, 391);
    expect_like_one_rank(world, recipe, {rows.unpacked(), rows.packed({{7}, {0, 6, 5, 1}, {}, {4, 3, 2}})},
                         {{.zero = std::nullopt}});
  });
}

TEST_P(Layouts, AMixtralBlockInFp16MatchesPlainDataParallelism) {
  run_on(4, [&](World& world) {
    Recipe recipe = mixtral(1).with(StateFormat{DType::kFp16, DType::kFp16, false, Moments::kNone});
    recipe.config.hidden = 8;
    recipe.step.batch = 4;
    recipe.session.optimizer = {.learning_rate = {1}};
    const Rows rows = Rows::random({7, 7, 7, 7}, 2);
    const std::string mixture = "model.layers.0.mlp.";
    const auto run = [&](const Layout& layout) {
      Training model(layout.of(recipe, world));
      // Equal logits choose the first two experts, so the others start unrouted.
      model.load_weights({{mixture + "gate.weight", std::vector<float>(32)}});
      std::vector<Tensors> seen;
      for (int step = 0; step < 2; ++step) {
        seen.push_back(centred_logits(model, rows.unpacked()));
        EXPECT_FALSE(model->step(rows.unpacked()).skipped);
        seen.push_back(model.gradients());
        seen.push_back(whole(model, Field::kWeight));
      }
      EXPECT_EQ(seen[1].at(mixture + "experts.3.gate_proj.weight"), std::vector<float>(128));
      EXPECT_NE(seen[1].at(mixture + "experts.1.gate_proj.weight"), std::vector<float>(128));
      return seen;
    };
    const std::vector<Tensors> expected = run({.zero = 0});
    for (const int zero : {1, 2}) {
      for (const int ep : {1, 2, 4}) {
        const std::vector<Tensors> actual = run({.ep = ep, .zero = zero});
        for (size_t i = 0; i < actual.size(); ++i) {
          EXPECT_EQ(beyond_tolerance(actual[i], expected[i], 10 * roundoff(DType::kFp16)), "")
              << "ZeRO " << zero << ", ep " << ep << ", result " << i;
        }
      }
    }
  });
}

// The mean cross-entropy of rows laid end to end.
double loss_of(const std::vector<float>& logits, const std::vector<Sequence>& sequences, size_t vocabulary) {
  double sum = 0;
  int targets = 0;
  const float* row = logits.data();
  for (const Sequence& sequence : sequences) {
    const std::span<const int32_t> labels = sequence.front().labels;
    for (size_t next = 1; next <= labels.size(); ++next, row += vocabulary) {
      if (next == labels.size() || labels[next] == kIgnoredLabel) continue;
      double exponentials = 0;
      for (size_t id = 0; id < vocabulary; ++id) exponentials += std::exp(double{row[id]});
      sum += std::log(exponentials) - row[labels[next]];
      ++targets;
    }
  }
  return sum / targets;
}

TEST_P(Layouts, ASixteenLayerLlamaGivesTheSameLogits) {
  run_on(4, [&](World& world) {
    const std::string query = "model.layers.0.self_attn.q_proj.weight";
    Rows rows;
    rows.add({3, 49, 12, 13, 25, 38, 0}, {3, kIgnoredLabel, 12, 13, kIgnoredLabel, 38, 0});
    rows.add({7, 8, 49}, {7, 8, 49});
    rows.add({1, 2}, {1, 2});
    Training lone(llama(16));
    const Tensors logits = centred_logits(lone, rows.unpacked());
    ASSERT_EQ(logits.at("logits").size(), 12U * 50);
    const double loss = lone->step(rows.unpacked()).loss;
    EXPECT_NEAR(loss_of(logits.at("logits"), rows.unpacked(), 50), loss, 1e-5);
    for (const Layout& layout : {Layout{.tp = 4}, {.pp = 2, .zero = 3}, {.tp = 2, .sp = true}}) {
      SCOPED_TRACE(layout.name());
      Training split(layout.of(llama(16), world));
      EXPECT_EQ(beyond_tolerance(centred_logits(split, rows.unpacked()), logits, 0, 1e-4), "");
      EXPECT_NEAR(split->step(rows.unpacked()).loss, loss, 1e-5);
      EXPECT_EQ(mismatch(Table(split->gradient(query)), Table(lone->gradient(query)), {0, 0, 1e-5}), "");
    }
  });
}

TEST_P(Layouts, CallsOfAnOpenEndedStepAddUpInEveryLayout) {
  run_on(4, [&](World& world) {
    const Rows rows = Rows::random({7, 24, 3, 12, 20, 9, 16, 5, 2, 11, 23}, 4);
    const std::vector<Sequence> sequences = rows.unpacked();
    const auto run = [&](Recipe recipe) {
      recipe.step.open_ended = true;
      Training training(recipe);
      Tensors seen;
      for (const size_t cut : {1, 9}) {
        training->forward(std::span(sequences).first(2));
        double loss = training->forward_backward(std::span(sequences).first(cut)).loss;
        seen[fmt::format("log-probabilities {}", cut)] =
            training->forward(sequences, {.log_probabilities = true}).log_probabilities;
        loss += training->forward_backward(std::span(sequences).subspan(cut)).loss;
        seen[fmt::format("step {}", cut)] = {static_cast<float>(loss),
                                             static_cast<float>(training->update(1e-2).gradient_norm)};
      }
      seen.merge(whole(training, Field::kWeight));
      return seen;
    };
    const Tensors expected = run(llama());
    uint64_t seed = 0;
    for (const Layout& layout : {Layout{.zero = 0},
                                 {.zero = 1},
                                 {.zero = 3},
                                 {.tp = 2, .sp = true},
                                 {.pp = 2, .zero = 1},
                                 {.tp = 2, .pp = 2}}) {
      EXPECT_EQ(beyond_tolerance(run(layout.of(llama().with(at_random(++seed)), world)), expected, 1e-4, 1e-5), "")
          << layout.name();
    }
  });
}

TEST_P(Layouts, AnUpdateInHalvesChangesNoBitInAnyLayout) {
  run_on(2, [&](World& world) {
    uint64_t seed = 0;
    for (const Layout& layout : {Layout{.zero = 0}, {.zero = 1}, {.zero = 3}, {.tp = 2, .sp = true}, {.pp = 2}}) {
      const auto weights = [&, seed = ++seed](UpdatePath path) {
        const Placer place = [&](const Workload& workload) {
          Placement placement = at_random(seed)(workload);
          std::ranges::fill(placement.slices, path);
          placement.order.together = layout.pp > 1 ? 1 : 2;
          return placement;
        };
        return train(layout.of(llama().with(place), world), batches_).weights;
      };
      EXPECT_EQ(first_difference(weights(UpdatePath::kHostInHalves), weights(UpdatePath::kResident)), "")
          << layout.name();
    }
  });
}

TEST_P(Layouts, UpdatesThatTheCpuLeavesForLaterChangeNoBitInAnyLayout) {
  run_on(2, [&](World& world) {
    uint64_t seed = 0;
    for (const Layout& layout : {Layout{.zero = 0}, {.zero = 1}, {.zero = 3}, {.tp = 2, .sp = true}, {.pp = 2}}) {
      const auto weights = [&, seed = ++seed](UpdatePath path) {
        Recipe recipe = llama().with([&](const Workload& workload) {
          Placement placement = at_random(seed)(workload);
          std::ranges::replace(placement.slices, UpdatePath::kCarried, path);
          return placement;
        });
        recipe.step.max_grad_norm = 0;
        return train(layout.of(recipe, world), batches_).weights;
      };
      EXPECT_EQ(first_difference(weights(UpdatePath::kHostLater), weights(UpdatePath::kResident)), "") << layout.name();
    }
  });
}

TEST_P(Layouts, ALongPipelineStepRunsInRoundsOfABoundedProgram) {
  run_on(2, [&](World& world) {
    const Rows rows = Rows::random(std::vector(261, 3), 5);
    Recipe recipe = llama();
    recipe.step.batch = 261;
    Training lone(recipe.with(statically({}, 87)));
    Training split(Layout{.pp = 2}.of(recipe, world));
    EXPECT_LE(split->plan().schedule.program.slots, 128);
    EXPECT_NEAR(split->step(rows.unpacked()).loss, lone->step(rows.unpacked()).loss, 1e-5);
    EXPECT_EQ(beyond_tolerance(split.gradients(), lone.gradients(), 1e-4, 1e-7), "");
  });
}

TEST_P(Layouts, OneInfiniteGradientOnOneRankMakesAllSkip) {
  run_on(4, [&](World& world) {
    const std::string embedding = "model.embed_tokens.weight";
    Rows rows;
    for (int row = 0; row < 8; ++row) rows.add({1, row == 6 ? 49 : 2, 3}, {1, 2, 3});
    for (const auto& [type, layout] : {std::pair{DType::kFp16, Layout{.ep = 2}}, {DType::kBf16, {.pp = 2}}}) {
      SCOPED_TRACE(layout.name());
      Recipe recipe = mixtral().with(StateFormat{type, type});
      recipe.session.optimizer.learning_rate = {1e-2, LearningRateShape::kConstant, 4};
      Training training(layout.of(recipe, world));
      EXPECT_FALSE(training->step(rows.unpacked()).skipped);
      const Tensors before = whole_state(training);
      Tensors bad = {{embedding, before.at(embedding)}};
      bad[embedding].back() = INFINITY;
      training.load_weights(bad);
      const StepResult skipped = training->step(rows.unpacked());
      EXPECT_TRUE(skipped.skipped);
      training.load_weights({{embedding, before.at(embedding)}});
      EXPECT_EQ(first_difference(whole_state(training), before), "");
      const StepResult next = training->step(rows.unpacked());
      EXPECT_FALSE(next.skipped);
      EXPECT_EQ(next.learning_rate, skipped.learning_rate);
      EXPECT_EQ(next.loss_scale, type == DType::kFp16 ? 128 : 1);
    }
  });
}

}  // namespace
}  // namespace spillway::test
