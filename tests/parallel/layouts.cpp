#include "tests/parallel/layouts.h"

#include "optim/session/logits.h"

namespace spillway::test {

std::string Layout::name() const {
  return fmt::format("tp {}{}, pp {}, ep {}, ZeRO {}", tp, sp ? " with sp" : "", pp, ep,
                     zero ? std::to_string(*zero) : "as placed");
}

Recipe Layout::of(Recipe recipe, World& world) const {
  recipe.graph.mesh = Mesh({world.size(), tp, pp, ep, sp}, world.rank());
  recipe.step.zero = zero;
  recipe.session.world = &world;
  return recipe;
}

Recipe RanksTest::llama(int layers) {
  Recipe recipe{.backend = GetParam(), .delayed = false};
  recipe.config.layers = layers;
  recipe.config.kv_heads = 4;
  recipe.config.tied_embeddings = true;
  recipe.config.windows = {};
  recipe.step.batch = 8;
  recipe.step.chunk_size = 4000;
  recipe.session.optimizer.epsilon = 1e-3;  // Or Adam would make whole steps out of rounding errors.
  return recipe;
}

Recipe RanksTest::mixtral(int layers) {
  Recipe recipe = llama(layers);
  recipe.config.qkv_bias = recipe.config.output_bias = recipe.config.qk_norm = recipe.config.tied_embeddings = false;
  recipe.config.experts = {.count = 4, .top_k = 2, .intermediate = 16, .balance_weight = 0.5F, .mixtral_names = true};
  for (int layer = 0; layer < layers; ++layer) recipe.config.experts.layers.push_back(layer);
  return recipe;
}

Recipe RanksTest::classic(Graph (*graph)(const ClassicConfig&, GraphOptions), const ClassicConfig& config) {
  Recipe recipe = llama();
  recipe.model = [=](const GraphOptions& options) { return graph(config, options); };
  return recipe;
}

ClassicConfig RanksTest::with_dropout() {
  return {.vocabulary = 50,
          .hidden = 32,
          .intermediate = 48,
          .layers = 2,
          .heads = 4,
          .positions = 24,
          .init_deviation = 0.15F,
          .embedding_dropout = 0.1F,
          .residual_dropout = 0.1F,
          .attention_dropout = 0.1F};
}

Tensors Forward::logits(const std::vector<Sequence>& sequences) {
  return {{"logits", gathered_logits(*training.operator->(), backend, reference_machine(), sequences)}};
}

std::vector<TensorInfo> tensors_of(Training& training) { return training->training_step().graph().tensors(); }

Tensors whole(Training& training, Field field) {
  const GatheredSource source(training->world(), training->state(), field);
  Tensors tensors;
  for (const TensorInfo& tensor : tensors_of(training)) {
    std::vector<float>& values = tensors[tensor.name];
    values.resize(element_count(tensor.shape));
    source.read(tensor.name, 0, values);
  }
  return tensors;
}

Tensors whole_state(Training& training) {
  Tensors tensors = whole(training, Field::kWeight);
  for (auto& [name, values] : whole(training, Field::kFirstMoment)) tensors[name + "/1"] = std::move(values);
  for (auto& [name, values] : whole(training, Field::kSecondMoment)) tensors[name + "/2"] = std::move(values);
  return tensors;
}

}  // namespace spillway::test
