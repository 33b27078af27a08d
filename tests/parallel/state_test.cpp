// State dicts and checkpoints on several ranks.

#include <gmock/gmock.h>

#include <csignal>

#include "chunks/checkpoint/reader.h"
#include "chunks/checkpoint/saver.h"
#include "chunks/state/random_weights.h"
#include "chunks/state/state_dict.h"
#include "placement/policy/auto_policy.h"
#include "tests/parallel/layouts.h"

namespace spillway::test {
namespace {

namespace fs = std::filesystem;

class SharedState : public RanksTest {};
ON_EACH_BACKEND(SharedState);

void expect_state_dicts(const Recipe& recipe, World& world) {
  Training training(recipe);
  const std::vector<TensorInfo> tensors = tensors_of(training);
  const std::vector<Parameter>& parameters = training->training_step().graph().parameters();
  const GatheredSource weights(world, training->state(), Field::kWeight);
  EXPECT_TRUE(get_state_dict(weights, tensors) == get_state_dict(RandomWeights(parameters, 1), tensors));

  const StateDict other = get_state_dict(RandomWeights(parameters, 2), tensors);
  load_state_dict(training->state(), Field::kWeight, tensors, other);
  int64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += 4 * element_count(tensor.shape);
  read_on_first_rank(world, training->state(), Field::kWeight, [&](const TensorSource& source) {
    StateDict joined;
    int shards = 0;
    for_each_state_shard(source, tensors, bytes / 3, [&](StateDict shard) {
      joined.merge(shard);
      EXPECT_TRUE(shard.empty()) << "a key came twice";
      ++shards;
    });
    EXPECT_GE(shards, 3);
    EXPECT_TRUE(joined == other);
  });
}

TEST_P(SharedState, StateDictsAreWholeUnderEveryPlacement) {
  const Placer automatic = [](const Workload& workload) {
    return AutoPolicy().choose({workload, reference_machine(), {int64_t{8} << 30, int64_t{8} << 30}});
  };
  std::vector<Placer> placers = {automatic};
  for (const double share : {0.0, 0.5, 1.0}) {
    for (const bool keep : {false, true}) placers.push_back(statically({share, 1, 1}, 1, {.keep_gathered = keep}));
  }
  for (const int ranks : {1, 4}) {
    run_on(ranks, [&](World& world) {
      for (const auto graph : {gpt2_graph, bert_graph}) {
        for (size_t index = 0; index < placers.size(); ++index) {
          SCOPED_TRACE(fmt::format("placement {}", index));
          Recipe recipe = classic(graph, with_dropout()).with(StateFormat{DType::kBf16, DType::kBf16});
          recipe.step.chunk_size = 5000;
          expect_state_dicts(Layout{.zero = std::nullopt}.of(recipe.with(placers[index]), world), world);
        }
      }
    });
  }
}

// No two elements of the result are equal, and few fit in 16 bits.
Tensors unique_values(const std::vector<TensorInfo>& tensors, float& last) {
  Tensors result;
  for (const TensorInfo& tensor : tensors) {
    std::vector<float>& values = result[tensor.name];
    for (int64_t i = 0; i < element_count(tensor.shape); ++i) values.push_back(last += 0x1p-20F);
  }
  return result;
}

// Each layout loads what the one before it saved.
void expect_same_bits_along(World& world, const Recipe& recipe, const std::string& name,
                            const std::vector<Layout>& layouts) {
  const CheckpointSeries series(fs::temp_directory_path() / name);
  on_first_rank(world, [&] { fs::create_directory(series.folder()); });
  std::map<Field, Tensors> expected;
  int64_t step = 0;
  for (const Layout& layout : layouts) {
    SCOPED_TRACE(name + ", " + layout.name());
    Training training(layout.of(recipe, world));
    const TrainingStep& model = training->training_step();
    if (step == 0) {
      float last = 0;
      for (const Field field : kSavedFields) {
        training->state().load(field, TensorsSource(expected[field] = unique_values(tensors_of(training), last)));
      }
    } else {
      load_checkpoint(CheckpointReader(series.path_of(step)), training->state());
      for (const Field field : kSavedFields) EXPECT_EQ(first_difference(whole(training, field), expected[field]), "");
    }
    CheckpointSaver(series, {.notify = [](const std::string&) {}, .world = &world})
        .save(rank_state(training->state(), model.graph().parameters(), model.format(), SavedContent::kAll),
              {.step = ++step});
  }
}

TEST_P(SharedState, ACheckpointHasTheSameBitsUnderAnotherMesh) {
  run_on(4, [&](World& world) {
    const auto shaped = [](Recipe recipe) {
      recipe.config.vocabulary = 128;
      recipe.config.hidden = 16;
      recipe.config.heads = recipe.config.kv_heads = 8;
      recipe.config.head_size = 2;
      recipe.config.rope_frequencies = {1};
      recipe.config.experts.count *= 2;
      recipe.step.sequence_length = 4;
      return recipe.with(StateFormat{DType::kBf16, DType::kBf16});
    };
    const ClassicConfig plain{
        .vocabulary = 128, .hidden = 16, .intermediate = 64, .layers = 8, .heads = 8, .positions = 4};
    const std::vector<Layout> dense = {
        {.tp = 2, .pp = 2, .zero = 0}, {.tp = 4, .sp = true}, {.pp = 2, .zero = 3}, {.pp = 4}};
    expect_same_bits_along(world, shaped(llama(8)), "gated", dense);
    expect_same_bits_along(world, shaped(classic(gpt2_graph, plain)), "plain", dense);
    expect_same_bits_along(world, shaped(mixtral(8)), "experts",
                           {{.tp = 2, .pp = 2, .ep = 2, .sp = true}, {.tp = 2, .zero = 0}, {.ep = 2}});
  });
}

TEST(StopSignal, OnOneRankMakesAllSaveTheSameStep) {
  const ScratchFolder folder;
  Command job({program_path(), "train", "--device=cpu", "--nproc=2", "--model", fixture("models/llama"), "--data",
               fixture("models/rows.jsonl"), "--seq-len=64", "--batch=4", "--steps=1000000", "--out", folder / "run"});
  ASSERT_TRUE(job.await_output("/1000000  loss")) << job.wait().output;
  int signalled = 0;
  for (const int process : job.survivors()) {
    const std::string variables = read_file(fmt::format("/proc/{}/environ", process));
    if (variables.find("SPILLWAY_RANK=1") != std::string::npos && kill(process, SIGTERM) == 0) ++signalled;
  }
  ASSERT_EQ(signalled, 1);
  const Outcome outcome = job.wait();
  EXPECT_EQ(outcome.status, 1) << outcome.output;
  const CheckpointReader checkpoint(find_checkpoint(folder / "run"));
  checkpoint.verify();
  EXPECT_THAT(outcome.output,
              testing::HasSubstr(fmt::format("stopped the run after step {};", checkpoint.record().step)));
}

}  // namespace
}  // namespace spillway::test
