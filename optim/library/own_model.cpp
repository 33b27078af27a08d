#include "optim/library/own_model.h"

#include <cmath>
#include <limits>
#include <set>

#include "models/layers/layers.h"

namespace spillway {
namespace {

constexpr float kNormEpsilon = 1e-6F;
constexpr double kRopeBase = 10000;

class GraphNetwork final : public Network {
 public:
  GraphNetwork(Graph& graph, int64_t vocabulary) : graph_(graph), layers_{graph}, vocabulary_(vocabulary) {}

  void begin_block(const std::string& name) override { graph_.begin_block(name); }

  Activation embed(const std::string& name, int64_t width) override {
    return Activation{ops::embedding(graph_, table(name, positive(name, width)))};
  }

  Activation rms_norm(const std::string& name, Activation x) override {
    return Activation{layers_.rms_norm(name, id_of(x), kNormEpsilon)};
  }

  Activation linear(const std::string& name, Activation x, int64_t width) override {
    return Activation{layers_.widen(id_of(x), {{name, positive(name, width)}}, false, Recompute::kProjections)};
  }

  Activation attention(const std::string& name, Activation x, int heads, int kv_heads, Activation residual) override {
    const int64_t width = graph_.value(id_of(x)).cols;
    if (heads < 1 || kv_heads < 1 || width % heads != 0 || heads % kv_heads != 0) {
      refuse("{} has {} heads and {} key heads; the second must divide the first, and the first the width, {}", name,
             heads, kv_heads, width);
    }
    const AttentionShape shape{heads, kv_heads, static_cast<int>(width / heads)};
    std::vector<float> frequencies(shape.head_size / 2);
    for (int pair = 0; pair < shape.head_size / 2; ++pair) {
      frequencies[pair] = static_cast<float>(std::pow(kRopeBase, -2.0 * pair / shape.head_size));
    }
    const Layers layers = layers_.within(name);
    const ValueId qkv = layers.widen(
        id_of(x), {{"q_proj", shape.query_width()}, {"k_proj", shape.key_width()}, {"v_proj", shape.key_width()}},
        false, Recompute::kProjections);
    const ValueId mixed = ops::attention(graph_, ops::rope(graph_, qkv, shape, {std::move(frequencies)}), shape);
    return Activation{layers.add_back("o_proj", mixed, false, id_of(residual))};
  }

  Activation gated_mlp(const std::string& name, Activation x, int64_t width, Activation residual) override {
    const Layers layers = layers_.within(name);
    const ValueId gate_up =
        layers.widen(id_of(x), {{"gate_proj", positive(name, width)}, {"up_proj", width}}, false, Recompute::kMlp);
    return Activation{layers.add_back("down_proj", ops::glu(graph_, gate_up), false, id_of(residual))};
  }

  void predict(const std::string& name, Activation x) override {
    const ValueId input = id_of(x);
    ops::head_loss(graph_, input, table(name, graph_.value(input).cols));
  }

 private:
  static int64_t positive(const std::string& name, int64_t width) {
    if (width < 1) refuse("{} has a width of {}; give 1 or more", name, width);
    return width;
  }

  ValueId id_of(Activation x) const {
    const auto id = static_cast<ValueId>(x);
    if (id < 0 || id >= std::ssize(graph_.values()) || graph_.value(id).kind != Value::Kind::kActivation) {
      refuse("activation {} is not the result of a layer of this network", id);
    }
    return id;
  }

  ValueId table(const std::string& name, int64_t width) {
    return graph_.parameter({name + ".weight", {vocabulary_, width}}, {0, layers_.init_deviation}, Sharding::kRows);
  }

  Graph& graph_;
  Layers layers_;
  int64_t vocabulary_;
};

// A tensor without a gradient, or two of one name, would be trained wrongly in silence.
void check(const Graph& graph) {
  std::set<std::string> names;
  for (const TensorInfo& tensor : graph.tensors()) {
    if (!names.insert(tensor.name).second) refuse("two tensors are named {}; give each layer its own", tensor.name);
  }
  std::set<ValueId> read;
  for (const Node& node : graph.nodes()) read.insert(node.inputs.begin(), node.inputs.end());
  for (const Node& node : graph.nodes()) {
    if (&node == &graph.nodes().back() || read.contains(node.outputs.front())) continue;
    refuse("nothing reads {}; use each layer's result, and call predict() once, last",
           graph.value(node.outputs.front()).name);
  }
}

}  // namespace

ModelConfig config_of(const OwnModel& model) {
  if (model.vocabulary < 1 || !model.define) refuse("an OwnModel needs a vocabulary of 1 or more, and a definition");
  return {.architecture = "OwnModel",
          .vocabulary = model.vocabulary,
          .max_positions = std::numeric_limits<int32_t>::max(),
          .graph = [model](GraphOptions options, const FineTuning& /*tuning*/) {
            Graph graph(std::move(options));
            GraphNetwork network(graph, model.vocabulary);
            model.define(network);
            check(graph);
            return graph;
          }};
}

}  // namespace spillway
