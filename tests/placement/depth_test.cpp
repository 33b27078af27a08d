// Planning takes work in proportion to a model's depth. The work is counted, since times vary.

#include <gtest/gtest.h>

#include <atomic>

#include "placement/policy/auto_policy.h"
#include "placement/policy/knobs.h"
#include "runtime/base/units.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

std::unique_ptr<TrainingStep> step_of_depth(int layers, int batch) {
  Recipe recipe = Recipe{}.with(StateFormat{DType::kBf16, DType::kBf16});
  recipe.config = {.vocabulary = 8000,
                   .hidden = 2048,
                   .intermediate = 5632,
                   .layers = layers,
                   .heads = 16,
                   .kv_heads = 16,
                   .head_size = 128};
  recipe.config.rope_frequencies.resize(64);
  recipe.step = {.batch = batch, .sequence_length = 2048};
  return recipe.make_step();
}

// Counts the tasks of all the programs that a policy asks for.
class Counted final : public Workload {
 public:
  explicit Counted(const Workload& real) : real_(real) {}

  const Graph& graph() const override { return real_.graph(); }
  const ChunkLayout& layout() const override { return real_.layout(); }
  const StateFormat& format() const override { return real_.format(); }
  int batch() const override { return real_.batch(); }
  int64_t sequence_length() const override { return real_.sequence_length(); }
  bool defers_update() const override { return real_.defers_update(); }
  Program program(const Placement& placement) const override { return count(real_.program(placement)); }
  Program abridged_program(const Placement& placement, int most_slots) const override {
    return count(real_.abridged_program(placement, most_slots));
  }

  int64_t tasks() const { return tasks_; }

 private:
  Program count(Program program) const {
    tasks_ += std::ssize(program.tasks);
    return program;
  }

  const Workload& real_;
  mutable std::atomic<int64_t> tasks_ = 0;
};

TEST(Depth, FindingAddressesTakesAboutTheSameWorkForEachLayer) {
  for (const Knobs& knobs :
       {Knobs{.micro_batch = 4}, Knobs{.micro_batch = 1, .prefetch = 6, .recompute = 4, .pressure = 1.5, .on_cpu = 0.6},
        Knobs{.micro_batch = 2, .prefetch = 6, .activation_offload = 0.5, .pressure = 0.7, .carried = 0.1}}) {
    const auto steps_a_layer = [&](int layers) {
      const auto step = step_of_depth(layers, 4);
      const Draft draft({*step, reference_machine(), {}}, placement_for(*step, knobs, false));
      return static_cast<double>(draft.lowered().packing_steps) / layers;
    };
    EXPECT_LT(steps_a_layer(400), 1.5 * steps_a_layer(40)) << "at a pressure of " << knobs.pressure;
  }
}

TEST(Depth, TheSearchDraftsNoMoreForEachLayerOfADeepModel) {
  const auto tasks_a_layer = [](int layers) {
    const auto step = step_of_depth(layers, 2);
    const Counted counted(*step);
    AutoPolicy().choose({counted, reference_machine(), {8 * kGiB}});
    return static_cast<double>(counted.tasks()) / layers;
  };
  EXPECT_LT(tasks_a_layer(160), tasks_a_layer(16));
}

}  // namespace
}  // namespace spillway::test
