// The central promise: no placement, budget or recomputation changes a bit of the result.

#include <gmock/gmock.h>
#include <malloc.h>

#include "placement/policy/auto_policy.h"
#include "runtime/base/units.h"
#include "tests/support/backend_test.h"
#include "tests/support/offered_budgets.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

constexpr StateFormat kBf16{DType::kBf16, DType::kBf16};

class SameBits : public BackendTest {
 protected:
  static Recipe small(const StateFormat& format, double max_grad_norm = 1) {
    Recipe recipe = Recipe{.backend = GetParam()}.with(format);
    recipe.step.max_grad_norm = max_grad_norm;
    return recipe;
  }

  static void expect_resident_bits(const Recipe& recipe, int micro_batch, const std::vector<Placer>& placers) {
    Recipe resident = recipe.with(statically({}, micro_batch));
    resident.delayed = false;
    const Tensors expected = outcome(resident);
    for (size_t i = 0; i < placers.size(); ++i) {
      EXPECT_EQ(first_difference(outcome(recipe.with(placers[i])), expected), "")
          << "placement " << i << ", micro-batches of " << micro_batch << ", clipped at " << recipe.step.max_grad_norm;
    }
  }
};
ON_EACH_BACKEND(SameBits);

TEST_P(SameBits, AcrossStaticFractions) {
  std::vector<Placer> placers;
  for (const Fractions& fractions :
       {Fractions{0, 0.5, 0}, {0, 1, 0}, {0, 0, 1}, {1, 0, 1}, {0.5, 0.3, 0.7}, {1, 1, 1}}) {
    placers.push_back(statically(fractions, 2));
  }
  placers.push_back(statically({1, 1, 1}, 2, {.keep_gathered = true}));
  for (const int prefetch : {0, 40}) placers.push_back(statically({1, 1, 1}, 2, {.prefetch = prefetch}));
  for (const double clip : {1, 0}) expect_resident_bits(small(kBf16, clip), 2, placers);
}

TEST_P(SameBits, OnEveryUpdatePathFromEveryHome) {
  std::vector<Placer> placers;
  for (const UpdatePath path : {UpdatePath::kResident, UpdatePath::kCarried, UpdatePath::kStreamed, UpdatePath::kHost,
                                UpdatePath::kHostInHalves, UpdatePath::kHostLater}) {
    for (const Space weights : {Space::kDevice, Space::kHost}) {
      for (const Space gradients : {Space::kDevice, Space::kHost}) {
        placers.emplace_back([=](const Workload& workload) {
          Placement placement = statically({}, 3)(workload);
          std::ranges::fill(placement.slices, path);
          std::ranges::fill(placement.chunks, ChunkPlacement{weights, gradients});
          return placement;
        });
      }
    }
  }
  for (const double clip : {1, 0}) expect_resident_bits(small(kBf16, clip), 3, placers);
}

TEST_P(SameBits, AtEveryLevelOfRecomputationWithAndWithoutOffload) {
  std::vector<Placer> placers;
  for (int level = 0; level <= static_cast<int>(Recompute::kAll); ++level) {
    for (const bool offload : {false, true}) {
      placers.emplace_back([=](const Workload& workload) {
        Placement placement = statically({}, 2)(workload);
        std::ranges::fill(placement.blocks, ActivationPlan{static_cast<Recompute>(level), offload});
        return placement;
      });
    }
  }
  expect_resident_bits(small(kBf16), 2, placers);
}

TEST_P(SameBits, InEveryStateFormat) {
  int seed = 0;
  for (const StateFormat& format : all_formats()) {
    SCOPED_TRACE(describe(format));
    Recipe recipe = small(format, ++seed % 2);
    recipe.config.tied_embeddings = seed % 4 < 2;
    const int micro_batch = 1 + seed % 5 % 3;
    expect_resident_bits(recipe, micro_batch, {at_random(seed, micro_batch)});
  }
}

TEST_P(SameBits, WhenTheStateIsReadAndEvaluatedBetweenSteps) {
  for (const int seed : {1, 2, 3}) {
    const Recipe recipe = small({DType::kBf16, DType::kBf16, false, Moments::kInt8}).with(at_random(seed, seed));
    Training plain(recipe);
    Training watched(recipe);
    const Rows rows = Rows::random({20, 9, 24}, 7);
    for (int step = 0; step < 3; ++step) {
      EXPECT_EQ(watched->step(rows.unpacked()).loss, plain->step(rows.unpacked()).loss);
      if (step == 0) watched.state();
      if (step == 1) watched->forward(rows.unpacked());
    }
    EXPECT_EQ(first_difference(watched.state(), plain.state()), "");
  }
}

TEST_P(SameBits, WhenTheCpuStoresItsMomentsLater) {
  int seed = 0;
  for (const StateFormat& format : all_formats()) {
    if (format.moments != Moments::kFp32) continue;
    SCOPED_TRACE(describe(format));
    Recipe recipe = small(format);
    recipe.config.tied_embeddings = ++seed % 2 == 0;
    recipe.step.open_ended = seed % 4 == 0;
    Training whole(recipe.with(statically({}, 1 + seed % 3)));
    Training halved(recipe.with([&](const Workload& workload) {
      Placement placement = at_random(seed, 1 + seed % 3)(workload);
      std::ranges::replace(placement.slices, UpdatePath::kHost, UpdatePath::kHostInHalves);
      return placement;
    }));
    ASSERT_THAT(to_text(halved->plan().schedule), ::testing::HasSubstr("update of moments"));
    const Rows rows = Rows::random({20, 9, 24}, 7);
    for (Training* training : {&whole, &halved}) {
      (*training)->step(rows.unpacked());
      (*training)->forward(rows.unpacked());
    }
    EXPECT_EQ(first_difference(outcome(halved), outcome(whole)), "");
  }
}

TEST_P(SameBits, WhenTheCpuLeavesSomeUpdatesToTheNextPass) {
  for (const int seed : {1, 2, 3, 4}) {
    Recipe recipe = small({DType::kBf16, DType::kBf16, false, Moments::kInt8}, 0);
    recipe.config.tied_embeddings = seed % 2 == 0;
    Training prompt(recipe.with(statically({}, 1 + seed % 3)));
    Training later(recipe.with([&](const Workload& workload) {
      Placement placement = at_random(seed, 1 + seed % 3)(workload);
      for (size_t i = seed % 2; i < placement.slices.size(); i += 2) placement.slices[i] = UpdatePath::kHostLater;
      return placement;
    }));
    const Rows rows = Rows::random({20, 9, 24}, 7);
    for (int step = 0; step < 4; ++step) {
      EXPECT_EQ(later->step(rows.unpacked()).loss, prompt->step(rows.unpacked()).loss);
      if (step == 1) {
        EXPECT_EQ(later->forward(rows.unpacked()).loss, prompt->forward(rows.unpacked()).loss);
      }
    }
    EXPECT_EQ(first_difference(later.state(), prompt.state()), "");
    EXPECT_EQ(first_difference(outcome(later), outcome(prompt)), "");
  }
}

// Counts what is taken from a backend, and pins nothing above a size.
class WatchedBackend final : public Backend {
 public:
  WatchedBackend(const std::string& name, int64_t most_pinned)
      : inner_(make_backend(name, true, 0)), most_pinned_(most_pinned) {}

  const DeviceInfo& device() const override { return inner_->device(); }
  int64_t used_bytes() const override { return inner_->used_bytes(); }
  std::unique_ptr<Stream> make_stream() override { return inner_->make_stream(); }
  std::unique_ptr<Event> make_event(bool timed) override { return inner_->make_event(timed); }
  std::unique_ptr<Kernels> make_kernels(Stream& stream) override { return inner_->make_kernels(stream); }

  MemoryHold allocate(int64_t bytes) override {
    allocated.push_back(bytes);
    return inner_->allocate(bytes);
  }

  MemoryHold pin(std::byte* data, int64_t bytes) override {
    pinned.push_back(bytes);
    if (bytes > most_pinned_) fail("that is too much");
    return inner_->pin(data, bytes);
  }

  std::vector<int64_t> allocated;
  std::vector<int64_t> pinned;

 private:
  std::unique_ptr<Backend> inner_;
  int64_t most_pinned_;
};

// The embedding is several times as large as a slot of the staging ring.
TEST_P(SameBits, WhenPinningIsRefused) {
  Recipe recipe = small({.moments = Moments::kNone}).with(statically({1, 0.5, 1}, 3));
  recipe.config.vocabulary = 100000;
  recipe.config.tied_embeddings = true;
  recipe.step.chunk_size = 1 << 22;
  std::vector<std::string> warnings;
  recipe.session.notify = [&](const std::string& line) { warnings.push_back(line); };
  const Rows rows = Rows::random({3, 2}, 1, 0, 100000);
  std::vector<Tensors> states;
  for (const int64_t most_pinned : {INT64_MAX, 8 * kMiB}) {
    Training training(recipe, on_gpu() ? std::make_unique<WatchedBackend>("cuda", most_pinned)
                                       : make_cpu_backend({.delay_seed = 1, .most_pinned = most_pinned}));
    for (int step = 0; step < 3; ++step) ASSERT_FALSE(training->step(rows.unpacked()).skipped);
    states.push_back(training.state());
  }
  EXPECT_EQ(first_difference(states[1], states[0]), "");
  EXPECT_THAT(warnings, ::testing::ElementsAre(::testing::HasSubstr("could not be pinned")));
}

class Memory : public BackendTest {};
ON_EACH_BACKEND(Memory);

TEST_P(Memory, IsTakenOnceAndStaysFlatThoughTheLongestRowsComeLate) {
  auto owned = std::make_unique<WatchedBackend>(GetParam(), INT64_MAX);
  const WatchedBackend& backend = *owned;
  Training training(Recipe{}.with(kBf16).with(at_random(1, 2)), std::move(owned));
  const auto heap_after = [&](int steps, int length) {
    for (int step = 0; step < steps; ++step) {
      EXPECT_FALSE(training->step(Rows::random({length, length, length}, step).unpacked()).skipped);
    }
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
  };
  heap_after(5, 3);
  const int64_t warm = heap_after(20, 24);
  EXPECT_LT(heap_after(100, 24) - warm, on_gpu() ? kMiB : 4 * kKiB);  // The driver has a heap of its own.
  const Plan& plan = training->plan();
  EXPECT_EQ(backend.allocated, std::vector{plan.schedule.bytes_in(Space::kDevice)});
  ASSERT_EQ(backend.pinned.size(), 1);
  EXPECT_LE(backend.pinned[0], plan.footprint.host - host_reserve(reference_machine()) + kAlignment);
}

class RandomProblem {
 public:
  explicit RandomProblem(uint64_t seed) : key_(RandomKey{seed}.with(0)) {
    const std::vector<StateFormat> formats = all_formats();
    recipe = recipe.with(formats[below(formats.size())]);
    DecoderConfig& config = recipe.config;
    config.vocabulary = 50 + below(300);
    config.hidden = 8 + 4 * below(12);
    config.intermediate = 8 + below(90);
    config.layers = 1 + below(4);
    config.kv_heads = 1 << below(3);
    config.windows.assign(config.layers, 3 * below(3));
    for (bool* flag : {&config.tied_embeddings, &config.qkv_bias, &config.mlp_bias, &config.qk_norm})
      *flag = below(2) == 0;
    const std::string frozen = std::array{"none", "none", "embed", "mlp", "k_proj", "layers.0"}[below(6)];
    recipe.graph.is_frozen = [frozen](const std::string& name) { return name.find(frozen) != name.npos; };
    recipe.step.batch = 3 + below(3);
    recipe.step.max_grad_norm = below(2);
    recipe.step.chunk_size = below(3) == 0 ? std::nullopt : std::optional(300 + below(6000));
    fixed = {.micro_batch = 1 + below(3), .keep_gathered = below(5) == 0};
    if (below(4) == 0) fixed.recompute = static_cast<Recompute>(below(5));
    if (below(4) == 0) fixed.prefetch = below(8);
  }

  // From below the least that fits to above what needs no offload.
  Budget budget(const Workload& workload) {
    const PlacementProblem open{workload, reference_machine()};
    const Footprint lean = AutoPolicy(fixed).least_footprint(open);
    const Footprint resident = Draft(open, statically({}, *fixed.micro_batch)(workload)).footprint();
    const auto between = [&](int64_t low, int64_t high) { return low + (high - low) * (below(12) - 1) / 9; };
    return {between(lean.device, resident.device), below(3) == 0 ? between(resident.host, lean.host) : INT64_MAX};
  }

  Recipe recipe;
  FixedChoices fixed;

 private:
  int below(size_t end) { return static_cast<int>(key_.bits(drawn_++) % end); }

  RandomKey key_;
  uint32_t drawn_ = 0;
};

TEST_P(SameBits, AutoPolicyKeepsToAnyBudgetOrNamesOneThatWorks) {
  constexpr int kProblems = 24;
  int refused = 0;
  for (int seed = 0; seed < kProblems; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    RandomProblem random(seed);
    random.recipe.backend = GetParam();
    const auto step = random.recipe.make_step();
    PlacementProblem problem{*step, reference_machine(), random.budget(*step)};
    Placement placement;
    try {
      placement = AutoPolicy(random.fixed).choose(problem);
    } catch (const Refusal& refusal) {
      ++refused;
      const std::vector<Budget> offered = budgets_offered(refusal.what(), problem.budget);
      ASSERT_FALSE(offered.empty()) << refusal.what();
      problem.budget = offered[seed % offered.size()];
      placement = AutoPolicy(random.fixed).choose(problem);
    }
    EXPECT_TRUE(make_plan(problem, placement).footprint.fits(problem.budget));
    EXPECT_EQ(placement.micro_batch, random.fixed.micro_batch);
    expect_resident_bits(random.recipe, placement.micro_batch, {[&](const Workload&) { return placement; }});
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kProblems / 2);
}

}  // namespace
}  // namespace spillway::test
