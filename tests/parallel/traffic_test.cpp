// What ranks send and hold, and the calls and layouts that are rejected.

#include <gmock/gmock.h>

#include "optim/session/mesh_shape.h"
#include "runtime/schedule/collective_check.h"
#include "tests/parallel/layouts.h"

namespace spillway::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kLayers = 4;
constexpr int kHidden = 256;
constexpr int kLength = 24;
constexpr int kBatch = 8;

class Traffic : public RanksTest {
 protected:
  // Every tensor is a whole number of blocks, so only the ends of shards are padded.
  static Recipe wide(Recipe recipe) {
    recipe.config.hidden = kHidden;
    recipe.config.vocabulary = 64;
    recipe.config.intermediate = 128;
    recipe.config.qkv_bias = recipe.config.output_bias = recipe.config.qk_norm = recipe.config.tied_embeddings = false;
    recipe.step.chunk_size = 70000;
    return recipe;
  }

  static double parameters(Training& training) {
    int64_t count = 0;
    for (const TensorInfo& tensor : tensors_of(training)) count += element_count(tensor.shape);
    return static_cast<double>(count);
  }

  double sent_in_a_step(Training& training, Group group) const {
    const int64_t before = training->bytes_sent(group);
    training->step(rows_.unpacked());
    return static_cast<double>(training->bytes_sent(group) - before);
  }

  const Rows rows_ = Rows::random(std::vector(kBatch, kLength), 1);
};
ON_EACH_BACKEND(Traffic);

TEST_P(Traffic, IsTheTextbookCountAndStateShrinks) {
  run_on(4, [&](World& world) {
    const Recipe recipe = wide(llama(kLayers));
    const double activations = 4.0 * kBatch * kLength * kHidden;
    const auto expect_state_share = [](Training& training, double share) {
      double elements = 0;
      for (const Slice& slice : training->training_step().layout().slices) elements += slice.elements;
      EXPECT_NEAR(elements / parameters(training) / share, 1, 0.03);
    };
    // Gathers plus scatters of the whole model, in two micro-batches.
    for (const auto& [zero, passes] : {std::pair{0, 2}, {1, 2}, {2, 3}, {3, 6}}) {
      SCOPED_TRACE(fmt::format("ZeRO {}", zero));
      Training training(Layout{.zero = zero}.of(recipe, world));
      const double ratio = sent_in_a_step(training, Group::kData) / (passes * 0.75 * 4 * parameters(training));
      EXPECT_LT(ratio, 1.02);
      EXPECT_GT(ratio, zero == 3 ? 5.0 / 6 : 0.999);  // Chunks that are needed again at once stay gathered.
      expect_state_share(training, zero == 0 ? 1 : 0.25);
    }
    for (const bool sp : {false, true}) {
      SCOPED_TRACE(sp ? "sp" : "tp");
      Training training(Layout{.tp = 4, .sp = sp}.of(recipe, world));
      const double sums = (4 * kLayers + 2) * 2 * 0.75 * activations;
      const double summaries = 3 * 8 * kBatch * (kLength - 1);  // A row's last token is no target.
      const double norm_gradients = sp ? (2 * kLayers + 1) * 2 * 0.75 * 4 * kHidden : 0;
      EXPECT_EQ(sent_in_a_step(training, Group::kTensor), sums + summaries + norm_gradients);
      expect_state_share(training, 0.25);
    }
    Training stages(Layout{.pp = 4}.of(recipe, world));
    const int neighbours = world.rank() == 0 || world.rank() == 3 ? 1 : 2;
    EXPECT_EQ(sent_in_a_step(stages, Group::kPipeline), neighbours * activations);

    // With a router of zeros, all tokens go to the experts of the first two ranks. Counts of slots travel too.
    Training experts(Layout{.ep = 4}.of(wide(mixtral(1)), world));
    experts.load_weights({{"model.layers.0.mlp.gate.weight", std::vector<float>(size_t{4} * kHidden)}});
    const int sent_and_returned = world.rank() < 2 ? 1 + 3 : 2;
    EXPECT_NEAR(sent_in_a_step(experts, Group::kExpert), 2 * sent_and_returned * activations / 4, 256);
  });
}

TEST_P(Traffic, ALayoutThatDoesNotDivideIsRefusedWithOneThatWould) {
  const std::vector<std::pair<MeshShape, std::string>> cases = {
      {{.ranks = 6, .tensor = 2, .pipeline = 2}, "8 ranks would"},
      {{.ranks = 4, .expert = 3}, "the 4 ranks of a stage; --ep 2 would"},
      {{.ranks = 5, .tensor = 5}, "; --tp 1 would, and so would --tp 4 --nproc 4"},
      {{.ranks = 8, .expert = 8}, "4 experts; --ep 4 would"},
      {{.ranks = 6, .expert = 6}, "4 experts; --ep 2 would, and so would --ep 4 --nproc 4"},
      {{.ranks = 8, .tensor = 8, .expert = 8}, "; --tp 4 --ep 4 would"},
      {{.ranks = 3, .tensor = 3, .sequence_parallel = true}, "; --tp 1 without --sequence-parallel would"},
      {{.ranks = 3, .pipeline = 3}, "use --pp 2 or less"}};
  Recipe recipe = mixtral();
  const auto build = [&](const Mesh& mesh) {
    recipe.graph.mesh = mesh;
    recipe.make_step();
  };
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { lay_out(bad.first, 0, build); }, ThrowsMessage<Refusal>(HasSubstr(bad.second)));
  }
  // Four ranks would divide the heads, and three the experts' width.
  recipe.config.experts.intermediate = 18;
  EXPECT_THAT([&] { lay_out({.ranks = 8, .tensor = 8}, 0, build); },
              ThrowsMessage<Refusal>(testing::EndsWith("; --tp 2 would")));
}

TEST(CollectiveCheck, RejectsCallsThatDifferOrWaitForEver) {
  using Calls = std::vector<std::vector<CollectiveCall>>;
  const auto expect_error = [](const MeshShape& shape, const Calls& calls, const std::string& text) {
    EXPECT_THAT([&] { verify_collectives(shape, calls); }, ThrowsMessage<Error>(HasSubstr(text)));
  };
  const MeshShape grid{.ranks = 4, .tensor = 2};
  const CollectiveCall data{Group::kData, -1, 1, 64, 64};
  const CollectiveCall tensor{Group::kTensor, -1, 1, 64, 64};
  EXPECT_NO_THROW(verify_collectives(grid, Calls(4, {data, tensor})));
  expect_error(grid, {{data}, {data}, {data}, {{Group::kData, -1, 1, 32, 32}}}, "collective 0 of rank 3");
  expect_error(grid, {{data}, {data}, {{Group::kData, -1, 2, 64, 64}}, {data}}, "does not match");
  expect_error(grid, {{data}, {data}, {data}, {}}, "rank 1 would wait for ever");
  expect_error(grid, {{data, tensor}, {tensor, data}, {tensor, data}, {data, tensor}}, "would wait for ever");

  const MeshShape line{.ranks = 2, .pipeline = 2};
  const auto with = [](int peer, int sent, int received) {
    return CollectiveCall{Group::kPipeline, peer, 1, sent, received};
  };
  EXPECT_NO_THROW(verify_collectives(line, {{with(1, 8, 16)}, {with(0, 0, 8), with(0, 16, 0)}}));
  expect_error(line, {{with(1, 8, 0), with(1, 0, 8)}, {with(0, 8, 0), with(0, 0, 8)}}, "would wait for ever");
  expect_error(line, {{with(1, 8, 0)}, {with(0, 0, 16)}}, "does not match");
}

}  // namespace
}  // namespace spillway::test
