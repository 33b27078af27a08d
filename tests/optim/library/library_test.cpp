// The installed header: adapters against PEFT, policies of a user's own, and what is refused.

#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "optim/include/spillway/spillway.h"
#include "runtime/base/error.h"
#include "runtime/io/safetensors_reader.h"
#include "tests/support/backend_test.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using ::testing::Each;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::ThrowsMessage;

std::vector<TokenRow> fixture_rows() {
  std::vector<TokenRow> rows;
  std::ifstream file(fixture("models/rows.jsonl"));
  for (std::string line; std::getline(file, line);) {
    const auto row = nlohmann::json::parse(line);
    rows.push_back({row["input_ids"], row["labels"]});
  }
  return rows;
}

class Library : public BackendTest {
 protected:
  static TrainingSettings adapted() {
    return {.batch = 8,
            .seq_len = 208,
            .cpu = std::string(GetParam()) == "cpu",
            .fp32 = true,
            .lora_rank = 3,
            .lora_alpha = 5};
  }

  static void expect_gradients_of_peft(const std::string& name, const TrainingSettings& settings) {
    const SafetensorsReader expected(fixture("lora/" + name + ".safetensors"));
    Training training(fixture("models/llama"), settings);
    std::vector<std::string> adapters = training.tensor_names();
    std::erase_if(adapters, [](const std::string& tensor) { return tensor.find("lora_") == std::string::npos; });
    ASSERT_EQ(2 * adapters.size() + 1, expected.tensors().size());
    for (const std::string& tensor : adapters) training.set_tensor(tensor, expected.read_all(tensor));
    EXPECT_NEAR(training.step(fixture_rows()), expected.read_all("loss")[0], 1e-5);
    for (const std::string& tensor : adapters) {
      EXPECT_THAT(training.gradient(tensor), Pointwise(FloatNear(1e-6), expected.read_all("grad/" + tensor))) << tensor;
    }
  }
};
ON_EACH_BACKEND(Library);

TEST_P(Library, AdaptersHaveTheGradientsOfPeftAtEveryLevelOfRecomputation) {
  for (const double recompute : {0.0, 0.25, 0.5, 0.75, 1.0}) {
    SCOPED_TRACE(recompute);
    TrainingSettings settings = adapted();
    settings.policy = [&](const MemoryProblem& problem) {
      const MemoryChoice::Chunk offloaded{MemoryChoice::Home::kHost, MemoryChoice::Update::kHost};
      return MemoryChoice{std::vector(problem.chunks.size(), offloaded), 3, recompute};
    };
    expect_gradients_of_peft("all", settings);
  }
}

TEST_P(Library, AdaptsPartOfAFusedProduct) {
  TrainingSettings settings = adapted();
  settings.lora_target = {"q_proj", "*.self_attn.v_proj.weight", "mlp.up_*"};
  expect_gradients_of_peft("some", settings);
}

TEST_P(Library, AdaptersStartAsInPeft) {
  Training training(fixture("models/llama"), adapted());
  EXPECT_THAT(training.tensor("model.layers.1.mlp.down_proj.lora_B.weight"), Each(0.0F));
  const auto [least, most] = std::ranges::minmax(training.tensor("model.layers.1.mlp.down_proj.lora_A.weight"));
  EXPECT_NEAR(least * std::sqrt(48), -0.95, 0.05);
  EXPECT_NEAR(most * std::sqrt(48), 0.95, 0.05);
}

TEST_P(Library, StateDictsCarryARunOverToAnotherPlacementShardByShard) {
  TrainingSettings settings = adapted();
  Training first(fixture("models/llama"), settings);
  for (int step = 0; step < 2; ++step) first.step(fixture_rows());
  settings.seed = 1;
  settings.policy = [](const MemoryProblem& problem) {
    const MemoryChoice::Chunk offloaded{MemoryChoice::Home::kHost, MemoryChoice::Update::kHost};
    return MemoryChoice{std::vector(problem.chunks.size(), offloaded), 8};
  };
  Training second(fixture("models/llama"), settings);
  for (const StatePart part : {StatePart::kWeights, StatePart::kFirstMoments, StatePart::kSecondMoments}) {
    int shards = 0;
    first.for_each_state_shard(part, 4096, [&](NamedTensors shard) {
      ++shards;
      const UnmatchedKeys keys = second.load_state_dict(part, std::move(shard), false);
      EXPECT_FALSE(keys.missing.empty());
      EXPECT_TRUE(keys.unexpected.empty());
    });
    EXPECT_GT(shards, 1);
    EXPECT_TRUE(second.state_dict(part) == first.state_dict(part));
  }
  EXPECT_EQ(first.state_dict().size(), first.tensor_names().size());
  second.set_steps(first.steps());
  for (Training* training : {&first, &second}) training->step(fixture_rows());
  const std::string name = "model.layers.1.mlp.down_proj.lora_B.weight";
  EXPECT_THAT(second.tensor(name), Pointwise(FloatNear(1e-6), first.tensor(name)));

  const NamedTensors stray = {{"stray", {{1}, {0}}}};
  EXPECT_THAT([&] { second.load_state_dict(StatePart::kWeights, stray); },
              ThrowsMessage<Refusal>(HasSubstr("Unexpected: stray")));
}

TEST_P(Library, RefusesBadRowsNamesAndPolicies) {
  const auto refused = [](const char* text) { return ThrowsMessage<Refusal>(HasSubstr(text)); };
  TrainingSettings settings = adapted();
  Training training(fixture("models/llama"), settings);
  EXPECT_THAT([&] { training.step(std::vector<TokenRow>{{{1, 96}}}); }, refused("id 96"));
  EXPECT_THAT([&] { training.tensor("absent"); }, refused("no tensor absent"));

  const auto start = [&] { const Training other(fixture("models/llama"), settings); };
  settings.policy = [](const MemoryProblem&) { return MemoryChoice{}; };
  EXPECT_THAT(start, refused("placed 0 chunks"));
  settings.policy = [](const MemoryProblem& problem) {
    return MemoryChoice{std::vector<MemoryChoice::Chunk>(problem.chunks.size())};
  };
  settings.gpu_memory = 1000;
  EXPECT_THAT(start, refused("the policy's placement needs"));

  const OwnModel twins{8, [](Network& network) { network.predict("table", network.embed("table", 8)); }};
  EXPECT_THAT([&] { const Training other(twins, {.cpu = true}); }, refused("two tensors are named table.weight"));
}

}  // namespace
}  // namespace spillway::test
