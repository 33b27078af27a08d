#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/snapshot.h"
#include "tests/chunks/checkpoint/hand_cut.h"
#include "tests/support/backend_test.h"
#include "tests/support/files.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

class CheckpointRoundTrip : public BackendTest {
 protected:
  static RankState state_of(Training& training, SavedContent content = SavedContent::kAll) {
    const TrainingStep& step = training->training_step();
    return rank_state(training->state(), step.graph().parameters(), step.format(), content);
  }

  ScratchFolder scratch_;
  std::filesystem::path folder_ = scratch_ / "checkpoint";
};

ON_EACH_BACKEND(CheckpointRoundTrip);

TEST_P(CheckpointRoundTrip, EveryFormatGoesOnWithTheSameBitsUnderAnotherPlacement) {
  uint64_t seed = 0;
  for (const StateFormat& format : all_formats()) {
    if (format.gradients != format.weights) continue;
    SCOPED_TRACE(describe(format));
    Recipe recipe = Recipe{.backend = GetParam()}.with(format);
    recipe.graph.is_frozen = [](const std::string& name) { return name.ends_with("0.self_attn.k_proj.weight"); };
    Training saved(recipe.with(at_random(++seed)));
    outcome(saved);
    RankState state = state_of(saved);
    if (seed % 4 == 1) state = take_snapshot(state, std::make_shared<HostPages>(snapshot_bytes(state), Topology()));
    save_ranks(folder_, {state});

    Training loaded(recipe.with(at_random(++seed)));
    const CheckpointReader checkpoint(folder_);
    load_checkpoint(checkpoint, loaded->state());
    loaded->restore(saved->progress());
    EXPECT_EQ(checkpoint.bytes_read(),
              checkpoint_bytes(saved->training_step().graph().parameters(), format, SavedContent::kAll));
    EXPECT_EQ(first_difference(loaded.state(), saved.state()), "");
    EXPECT_EQ(first_difference(outcome(loaded), outcome(saved)), "");
  }
}

// Query, key and value share one parameter, and so do gate and up.
TEST_P(CheckpointRoundTrip, AUniqueValueInEveryElementSurvivesOtherCutsAndChunks) {
  Recipe recipe = Recipe{.backend = GetParam()}.with(StateFormat{DType::kBf16, DType::kBf16});
  Training first(recipe.with(at_random(3)));

  // As two ranks of tensor parallelism would hold it, one of them sharded again.
  std::vector<RankState> ranks;
  Tensors expected;
  float start = 0;
  for (const TensorInfo& tensor : first->training_step().graph().tensors()) {
    const int64_t half = element_count(tensor.shape) / 2;
    Piece low{Shape(tensor.shape.size()), tensor.shape, 0, half};
    const size_t axis = tensor.name.find("o_proj.w") == std::string::npos ? 0 : 1;
    low.extent[axis] /= 2;
    Piece high = low;
    high.offset[axis] = low.extent[axis];
    RankState state =
        cut_state(tensor, {low, {high.offset, high.extent, 0, 3}, {high.offset, high.extent, 3, half - 3}});
    state.read = [start, read = state.read](size_t piece, int64_t from, std::span<float> out) {
      read(piece, from, out);
      for (float& value : out) value += start;
    };
    ranks.push_back(std::move(state));
    for (int64_t i = 0; i < 2 * half; ++i) {
      expected[tensor.name].push_back(start + unique_value(Field::kWeight, i));
      expected[tensor.name + "/1"].push_back(start + unique_value(Field::kFirstMoment, i));
      expected[tensor.name + "/2"].push_back(start + unique_value(Field::kSecondMoment, i));
    }
    start += static_cast<float>(6 * half);
  }
  save_ranks(folder_, ranks);
  load_checkpoint(CheckpointReader(folder_), first->state());
  EXPECT_EQ(first_difference(first.state(), expected), "");

  save_ranks(folder_, {state_of(first)});
  recipe.step.chunk_size = 5000;
  recipe.backend = "cpu";
  Training second(recipe.with(at_random(4)));
  load_checkpoint(CheckpointReader(folder_), second->state());
  EXPECT_EQ(first_difference(second.state(), expected), "");
}

TEST_P(CheckpointRoundTrip, MomentsThatWereNotSavedBecomeZero) {
  Training training(Recipe{.backend = GetParam()});
  outcome(training);
  Tensors expected = training.state();
  for (auto& [name, values] : expected) {
    if (name.find('/') != std::string::npos) std::ranges::fill(values, 0.0F);
  }
  save_ranks(folder_, {state_of(training, SavedContent::kWeights)});
  outcome(training);
  load_checkpoint(CheckpointReader(folder_), training->state());
  EXPECT_EQ(first_difference(training.state(), expected), "");
}

TEST(CheckpointSize, EachFieldHasTheNarrowestExactType) {
  const std::vector<Parameter> parameters = {{.parts = {{"trained", {100}}}},
                                             {.parts = {{"frozen", {1}}}, .trainable = false}};
  const auto bytes = [&](const StateFormat& format) {
    return checkpoint_bytes(parameters, format, SavedContent::kAll);
  };
  EXPECT_EQ(bytes({}), 1204);
  EXPECT_EQ(bytes({.weights = DType::kBf16}), 1202);
  EXPECT_EQ(bytes({.weights = DType::kFp16, .moments = Moments::kNone}), 402);
  EXPECT_EQ(bytes({.weights = DType::kBf16, .master_weights = false, .moments = Moments::kInt8}), 602);
}

}  // namespace
}  // namespace spillway::test
