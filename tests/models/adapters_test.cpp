// Which projections get adapters, and the gradient of one whose input is dropped.

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "models/adapters/targets.h"
#include "models/hf/config.h"
#include "tests/support/backend_test.h"
#include "tests/support/expected.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// The last two parts of their names.
std::set<std::string> adapted(const std::string& family, const Lora& lora) {
  const std::vector<TensorInfo> tensors = read_model_config(fixture("models") / family).graph({}, {lora}).tensors();
  lora.check(tensors);
  std::set<std::string> names;
  for (const AdapterPair& pair : adapter_pairs(tensors)) {
    const std::string& name = pair.projection;
    names.insert(name.substr(name.rfind('.', name.rfind('.') - 1) + 1));
  }
  return names;
}

Lora targets(const std::string& list) { return {.rank = 2, .alpha = 4, .targets = split_lists({list})}; }

TEST(LoraTargets, AreTheAttentionAndTheDenseMlpsByDefault) {
  EXPECT_THAT(adapted("qwen3_moe", targets("")),
              ElementsAre("mlp.down_proj", "mlp.gate_proj", "mlp.up_proj", "self_attn.k_proj", "self_attn.o_proj",
                          "self_attn.q_proj", "self_attn.v_proj"));
  EXPECT_THAT(adapted("gpt2", targets("")), ElementsAre("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"));
  std::set<std::string> of_bert = adapted("bert", targets(""));
  EXPECT_THAT(of_bert, ElementsAre("intermediate.dense", "output.dense", "self.key", "self.query", "self.value"));
  of_bert.insert("transform.dense");
  EXPECT_EQ(adapted("bert", targets("all-linear")), of_bert);
}

TEST(LoraTargets, TakeInRoutersAndExpertsOnlyByName) {
  EXPECT_EQ(adapted("qwen3_moe", targets("all-linear,*")), adapted("qwen3_moe", targets("")));
  EXPECT_THAT(adapted("qwen3_moe", targets("down_proj, gate")), ElementsAre("mlp.down_proj", "mlp.gate"));
  EXPECT_THAT(adapted("mixtral", targets("experts")), ElementsAre("experts.down_proj", "experts.gate_up_proj"));
  EXPECT_THAT(adapted("qwen3_moe", targets("mlp.experts.down_proj")), ElementsAre("experts.down_proj"));
  EXPECT_THAT(adapted("llama", targets("[q,v]_proj")), ElementsAre("self_attn.q_proj", "self_attn.v_proj"));
}

TEST(LoraTargets, MayHaveARankAndAnAlphaOfTheirOwn) {
  Lora lora = targets("all-linear,*_proj=4,o_proj=1,attn.q_proj=16:8");
  EXPECT_EQ(lora.adapter_of("layers.0.attn.k_proj")->scale, 1);
  EXPECT_EQ(lora.adapter_of("layers.0.attn.q_proj")->scale, 0.5F);
  EXPECT_EQ(lora.adapter_of("layers.0.attn.c_attn")->scale, 2);
  lora.rank_stabilised = true;
  EXPECT_EQ(lora.adapter_of("layers.0.attn.q_proj")->scale, 2);
  EXPECT_THAT([] { adapted("llama", targets("q_proj=0")); }, ThrowsMessage<Refusal>(HasSubstr("NAME=RANK")));
}

TEST(LoraTargets, ThatPeftCouldNotLoadAreRefused) {
  Lora lora = targets("experts");
  lora.dropout = 0.1;
  EXPECT_THAT([&] { adapted("mixtral", lora); }, ThrowsMessage<Refusal>(HasSubstr("take no dropout")));
  lora = targets("q_proj");
  lora.whole_modules = {"mlp"};
  EXPECT_THAT([&] { adapted("qwen3_moe", lora); }, ThrowsMessage<Refusal>(HasSubstr("routed experts")));
}

class LoraDropout : public BackendTest {};
ON_EACH_BACKEND(LoraDropout);

// The first step of every session draws the same masks, so the loss can be differenced along the gradient.
TEST_P(LoraDropout, HasTheGradientOfItsLoss) {
  Recipe recipe{.backend = GetParam()};
  recipe.config.lora = {.rank = 3, .alpha = 6, .dropout = 0.4};
  recipe.graph.is_frozen = [](const std::string& name) { return !is_adapter(name); };
  const Rows rows = Rows::random({24, 24, 19}, 1);
  Training first(recipe);
  const Tensors weights = with_grown_adapters(first.read(Field::kWeight));
  first.load_weights(weights);
  first->step(rows.unpacked());
  const Tensors gradients = first.gradients();
  for (const std::string part :
       {"layers.0.self_attn.q_proj.lora_A", "layers.0.mlp.down_proj.lora_B", "layers.1.mlp.up_proj.lora_A"}) {
    const std::string name = "model." + part + ".weight";
    const std::vector<float>& gradient = gradients.at(name);
    double square = 0;
    for (const float value : gradient) square += value * value;
    const auto loss_at = [&](double distance) {
      Tensors moved = weights;
      for (size_t i = 0; i < gradient.size(); ++i)
        moved.at(name)[i] += static_cast<float>(distance * gradient[i] / std::sqrt(square));
      Training training(recipe);
      training.load_weights(moved);
      return training->step(rows.unpacked()).loss;
    };
    EXPECT_NEAR((loss_at(0.02) - loss_at(-0.02)) / 0.04 / std::sqrt(square), 1, 0.01) << name;
  }
}

}  // namespace
}  // namespace spillway::test
