#include "chunks/tiers/chunk_manager.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "runtime/base/units.h"
#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr const char* kQuery = "model.layers.0.self_attn.q_proj.weight";
constexpr const char* kKey = "model.layers.0.self_attn.k_proj.weight";
constexpr const char* kFrozen = "model.layers.0.mlp.up_proj.weight";

// The same tensors with other values, between `middle` - 1 and `middle` + 1.
Tensors redrawn(Tensors tensors, uint64_t seed, float middle = 0) {
  for (auto& [name, values] : tensors) {
    const Table table = random_table(1, std::ssize(values), DType::kFp32, seed = seed * 31 + 1);
    for (size_t i = 0; i < values.size(); ++i) values[i] = middle + static_cast<float>(table.values[i]);
  }
  return tensors;
}

class Chunks : public BackendTest {
 protected:
  // Tensors span several slices, and slices hold several tensors.
  static Recipe recipe(const StateFormat& format, Placer placer) {
    Recipe result = Recipe{.backend = GetParam(), .delayed = false}.with(format).with(std::move(placer));
    result.config.layers = 1;
    result.step.chunk_size = 700;
    result.graph.is_frozen = [](const std::string& name) { return name == kFrozen; };
    return result;
  }
};
ON_EACH_BACKEND(Chunks);

TEST_P(Chunks, EveryFieldComesBackAtItsPrecisionFromEveryHome) {
  for (const StateFormat& format : all_formats()) {
    if (format.gradients != format.weights) continue;
    SCOPED_TRACE(describe(format));
    std::vector<Tensors> states;
    for (const Placer& placer : {statically({}), statically({1, 1, 1}), at_random(1)}) {
      Training training(recipe(format, placer));
      const Tensors weights = redrawn(training.read(Field::kWeight), 1);
      Tensors first = redrawn(weights, 2);
      Tensors second = redrawn(weights, 3, 1);
      first.erase(kFrozen);
      second.erase(kFrozen);
      training->state().load(Field::kWeight, TensorsSource(weights));
      training->state().load(Field::kFirstMoment, TensorsSource(first));
      training->state().load(Field::kSecondMoment, TensorsSource(second));

      const Tensors state = states.emplace_back(training.state());
      EXPECT_EQ(first_difference(state, states.front()), "");
      for (const auto& [name, values] : weights) {
        const DType type = format.master_weights && name != kFrozen ? DType::kFp32 : format.weights;
        const Tolerance exactness = type == DType::kFp32 ? Tolerance{} : Tolerance{roundoff(type), 0, 0x1p-25};
        EXPECT_EQ(mismatch(Table(state.at(name)), Table(values), exactness), "") << name;
        if (format.moments == Moments::kNone || name == kFrozen) continue;
        const Tolerance tolerance = format.moments == Moments::kInt8
                                        ? Tolerance{0x1p-4, 0x1p-15}
                                        : Tolerance{format.moments == Moments::kBf16 ? 0x1p-8 : 0};
        EXPECT_EQ(mismatch(Table(state.at(name + "/1")), Table(first.at(name)), tolerance), "") << name;
        EXPECT_EQ(mismatch(Table(state.at(name + "/2")), Table(second.at(name)), tolerance), "") << name;
      }
    }
  }
}

// This is what a checkpoint relies on.
TEST_P(Chunks, WhatIsReadLoadsElsewhereWithoutLossAndTrainsOnTheSame) {
  for (const StateFormat& format : all_formats()) {
    if (format.gradients != format.weights || format.moments == Moments::kNone) continue;
    SCOPED_TRACE(describe(format));
    Training trained(recipe(format, at_random(2)));
    outcome(trained);
    Recipe other = recipe(format, at_random(3));
    other.step.chunk_size = 4000;
    Training copy(other);
    for (const Field field : {Field::kWeight, Field::kFirstMoment, Field::kSecondMoment}) {
      copy->state().load(field, FieldSource(trained->state(), field));
    }
    copy->restore(trained->progress());
    EXPECT_EQ(first_difference(copy.state(), trained.state()), "");
    EXPECT_EQ(first_difference(outcome(copy), outcome(trained)), "");
  }
}

TEST_P(Chunks, AnyRangeOfAnyFieldCanBeRead) {
  for (const Placer& placer : {statically({}), statically({1, 1, 1})}) {
    Training training(recipe({DType::kBf16, DType::kBf16, true, Moments::kInt8}, placer));
    ChunkManager& chunks = training->state();
    outcome(training);
    training->step(Rows::random({24}, 1).unpacked());
    for (const Field field : {Field::kGradient, Field::kWeight, Field::kFirstMoment, Field::kSecondMoment}) {
      std::vector<float> all(chunks.elements("lm_head.weight"));
      chunks.read(field, "lm_head.weight", 0, all);
      EXPECT_EQ(std::ranges::count(all, 0.0F), 0);
      for (const auto& [first, count] : {std::pair(0, 0), {1, 1}, {255, 2}, {300, 700}, {1199, 1}, {1200, 0}}) {
        std::vector<float> part(count, NAN);
        chunks.read(field, "lm_head.weight", first, part);
        EXPECT_EQ(part, std::vector(all.begin() + first, all.begin() + first + count)) << first;
      }
    }
  }
}

TEST_P(Chunks, LoadingOnePartOfAFusedTensorLeavesTheOthers) {
  for (const Placer& placer : {statically({}), statically({1, 1, 1})}) {
    Training training(recipe({DType::kBf16, DType::kBf16}, placer));
    Tensors expected = training.read(Field::kWeight);
    const Tensors key = redrawn({{kKey, expected.at(kKey)}}, 1);
    training.load_weights(key);
    expected[kKey] = key.at(kKey);
    EXPECT_EQ(first_difference(training.read(Field::kWeight), expected), "");
  }
}

// Each element holds its own index.
class Indices final : public TensorSource {
 public:
  void read(const std::string& /*name*/, int64_t first, std::span<float> out) const override {
    for (float& value : out) value = static_cast<float>(first++);
  }
};

TEST_P(Chunks, ATensorLargerThanTheTransferAreaPassesInPieces) {
  Recipe wide = recipe({DType::kFp16, DType::kFp16, true, Moments::kNone}, statically({}));
  wide.config.vocabulary = 200000;
  wide.config.tied_embeddings = true;
  wide.step.chunk_size = 1 << 23;
  Training training(wide);
  training->state().load(Field::kWeight, Indices());
  std::vector<float> values(200000 * 24 - 77);
  std::vector<float> expected(values.size());
  training->state().read(Field::kWeight, "model.embed_tokens.weight", 77, values);
  Indices().read("", 77, expected);
  EXPECT_EQ(std::memcmp(values.data(), expected.data(), 4 * values.size()), 0);
}

TEST_P(Chunks, RefusesWhatIsNotThere) {
  Training training(recipe({.moments = Moments::kNone}, statically({})));
  const auto read = [&](Field field, const std::string& name, int64_t first) {
    return [=, &training] {
      std::array<float, 2> two{};
      training->state().read(field, name, first, two);
    };
  };
  EXPECT_THAT(read(Field::kWeight, "nothing", 0), ThrowsMessage<Refusal>(HasSubstr("no tensor nothing")));
  EXPECT_THAT(read(Field::kWeight, kQuery, 767), ThrowsMessage<Refusal>(HasSubstr("has 768 elements")));
  EXPECT_THAT(read(Field::kWeight, kKey, -1), ThrowsMessage<Refusal>(HasSubstr("element -1")));
  EXPECT_THAT(read(Field::kGradient, kFrozen, 0), ThrowsMessage<Refusal>(HasSubstr("frozen")));
  EXPECT_THAT(read(Field::kFirstMoment, kQuery, 0), ThrowsMessage<Refusal>(HasSubstr("no moments")));
}

// A pool that rounded up to a power of two would take two thirds more.
TEST_P(Chunks, FivePinnedBlocksTakeTheirSizeAndNoMore) {
  const int64_t bytes = (on_gpu() ? kGiB : 64 * kMiB) * 6 / 5;
  if (host_memory_limit().available < 10 * bytes) GTEST_SKIP() << "too little memory is free";
  Backend& backend = device().backend();
  const PinnedPool warm_up(backend, 16 * kMiB, {});
  const int64_t before = resident_bytes();
  std::deque<PinnedPool> pools;
  for (int i = 0; i < 5; ++i) pools.emplace_back(backend, bytes, Notify());
  EXPECT_NEAR(static_cast<double>(resident_bytes() - before) / static_cast<double>(5 * bytes), 1, 0.02);
}

}  // namespace
}  // namespace spillway::test
