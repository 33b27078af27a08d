#include "chunks/state/state_dict.h"

#include "models/hf/model_files.h"
#include "models/hf/weights.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

class StateDicts : public BackendTest {
 protected:
  static Recipe recipe() {
    Recipe recipe = Recipe::of_fixture(GetParam(), "llama").with(StateFormat{DType::kBf16, DType::kBf16});
    recipe.step.chunk_size = 5000;
    return recipe.with(statically({0.5, 0.5, 0.5}));
  }

  static std::vector<TensorInfo> tensors(Training& training, Field field = Field::kWeight) {
    return tensors_with(field, training->training_step().graph().parameters(), training->training_step().format());
  }

  static StateDict dict(Training& training, Field field = Field::kWeight) {
    return get_state_dict(FieldSource(training->state(), field), tensors(training, field));
  }

  static StateDict shifted(StateDict dict) {
    for (auto& entry : dict) {
      for (float& value : entry.second.values) value = value * 1.1F + 0.001F;
    }
    return dict;
  }

  static constexpr const char* kKey = "model.layers.1.self_attn.k_proj.weight";  // Fused with its neighbours.
};

ON_EACH_BACKEND(StateDicts);

TEST_P(StateDicts, EqualTheSourceAndTakeAnotherModelsUnderEveryPlacement) {
  std::vector<Placer> placers = {at_random(1), at_random(2)};
  for (const double share : {0.0, 0.5, 1.0}) {
    for (const bool keep : {false, true}) placers.push_back(statically({share, share, 1}, 1, {.keep_gathered = keep}));
  }
  for (const Placer& placer : placers) {
    Training training(recipe().with(placer));
    const StateDict source =
        get_state_dict(WeightFiles(recipe().weights, read_config_file(recipe().weights), {}), tensors(training));
    EXPECT_TRUE(dict(training) == source);
    const StateDict other = shifted(source);
    for (const Field field : {Field::kWeight, Field::kFirstMoment, Field::kSecondMoment}) {
      load_state_dict(training->state(), field, tensors(training, field), other);
      EXPECT_TRUE(dict(training, field) == other);
    }
  }
}

TEST_P(StateDicts, ShardsOfAThirdAreSeveralAndTogetherTheWhole) {
  Training training(recipe());
  const StateDict whole = dict(training);
  const auto bytes_of = [](const StateDict& some) {
    int64_t bytes = 0;
    for (const auto& entry : some) bytes += 4 * std::ssize(entry.second.values);
    return bytes;
  };
  for (const int64_t most : {bytes_of(whole) / 3, int64_t{1}}) {
    StateDict together;
    int shards = 0;
    for_each_state_shard(FieldSource(training->state(), Field::kWeight), tensors(training), most, [&](StateDict shard) {
      EXPECT_TRUE(bytes_of(shard) <= most || shard.size() == 1);
      together.merge(shard);
      EXPECT_TRUE(shard.empty()) << "a key came twice";
      ++shards;
    });
    EXPECT_TRUE(most == 1 ? shards == std::ssize(whole) : shards == 3 || shards == 4) << shards;
    EXPECT_TRUE(together == whole);
  }
}

TEST_P(StateDicts, AStrictLoadChangesNothingAndALenientOneReports) {
  Training training(recipe());
  const StateDict before = dict(training);
  StateDict given = shifted(before);
  given["extra"] = given.at(kKey);
  given.erase(kKey);
  const auto load = [&](Strictness strictness) {
    return load_state_dict(training->state(), Field::kWeight, tensors(training), given, strictness);
  };
  EXPECT_THAT([&] { load(Strictness::kStrict); }, IsRefused(std::string("Missing: ") + kKey, "Unexpected: extra"));
  given["model.norm.weight"].shape = {2, 16};
  EXPECT_THAT([&] { load(Strictness::kLenient); }, IsRefused("model.norm.weight", "[2, 16]", "[32]"));
  EXPECT_TRUE(dict(training) == before);

  given["model.norm.weight"].shape = {32};
  const KeyMismatch mismatch = load(Strictness::kLenient);
  EXPECT_THAT(mismatch.missing, testing::ElementsAre(kKey));
  EXPECT_THAT(mismatch.unexpected, testing::ElementsAre("extra"));
  given.erase("extra");
  given[kKey] = before.at(kKey);
  EXPECT_TRUE(dict(training) == given);
}

TEST_P(StateDicts, FrozenTensorsHaveAWeightAndNoMoments) {
  Recipe frozen = recipe();
  frozen.graph.is_frozen = [](const std::string& name) { return name == kKey; };
  Training training(frozen);
  EXPECT_TRUE(dict(training).contains(kKey));
  EXPECT_FALSE(dict(training, Field::kFirstMoment).contains(kKey));
  EXPECT_EQ(dict(training, Field::kFirstMoment).size() + 1, dict(training).size());
}

}  // namespace
}  // namespace spillway::test
