#include "tests/parallel/layouts.h"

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
  recipe.config.experts = {.count = 4, .top_k = 2, .intermediate = 16, .balance_weight = 0.5F};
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

Tensors centred_logits(Training& training, const std::vector<Sequence>& sequences, int vocabulary) {
  Rows rows;
  std::vector<Sequence> asked;
  for (int32_t id = 0; id < vocabulary; ++id) {
    for (const Sequence& sequence : sequences) {
      const std::span<const int32_t> ids = sequence.front().ids;
      asked.push_back({rows.add({ids.begin(), ids.end()}, std::vector(ids.size(), id))});
      asked.back().front().shifted = true;
    }
  }
  const std::vector<float> by_id = training->forward(asked, {.log_probabilities = true}).log_probabilities;
  const size_t tokens = by_id.size() / vocabulary;
  std::vector<float> logits;
  for (size_t token = 0; token < tokens; ++token) {
    double sum = 0;
    for (int id = 0; id < vocabulary; ++id) sum += by_id[id * tokens + token];
    for (int id = 0; id < vocabulary; ++id)
      logits.push_back(static_cast<float>(by_id[id * tokens + token] - sum / vocabulary));
  }
  return {{"logits", logits}};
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
