#include "runtime/graph/autodiff.h"

#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/graph/fp8_fusion.h"
#include "runtime/graph/fusion.h"
#include "runtime/ops/ops.h"

namespace spillway {

Backward::Backward(TrainingGraph& graph)
    : graph_(graph), wanted_(graph.model.values().size()), gradients_(wanted_.size(), kNoValue) {
  const Graph& model = graph.model;
  for (size_t id = 0; id < wanted_.size(); ++id) {
    const Value& value = model.values()[id];
    wanted_[id] = value.kind == Value::Kind::kWeight && model.parameters()[value.index].trainable;
  }
  for (const Node& node : model.nodes()) {
    const bool wanted = std::ranges::any_of(node.inputs, [&](ValueId input) { return wants(input); });
    for (const ValueId output : node.outputs) wanted_[output] = wanted;
  }
}

ValueId Backward::take(ValueId value) { return std::exchange(gradients_[value], kNoValue); }

bool Backward::is_shared(ValueId gradient) const { return std::ranges::count(gradients_, gradient) > 0; }

ValueId Backward::gradient_like(ValueId value) { return wants(value) ? room_for_gradient(value) : kNoValue; }

ValueId Backward::room_for_gradient(ValueId value) {
  Value gradient = graph().value(value);
  gradient.name += " gradient";
  gradient.sharding = gradient_sharding(gradient.sharding);
  if (gradient.kind == Value::Kind::kWeight) {
    gradient.kind = Value::Kind::kWeightGradient;
    gradient.type = graph().gradient_type();
  }
  return graph_.model.add_value(std::move(gradient));
}

void Backward::give(ValueId value, ValueId term) {
  if (!wants(value)) return;
  if (const ValueId earlier = take(value); earlier != kNoValue) {
    const ValueId sum = gradient_like(value);
    add_node({ops::add_op(), {earlier, term}, {sum}});
    term = sum;
  }
  gradients_[value] = term;
}

void Backward::add_node(Node node) {
  node.block = block_;
  graph_.backward.push_back(std::move(node));
}

void Backward::run() {
  const std::vector<Node>& nodes = graph().nodes();
  if (nodes.empty() || nodes.back().outputs.front() != graph().losses()) fail("a model must end in its loss");
  if (!wants(graph().losses())) refuse("every tensor is frozen, so there is nothing to train");
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (node != nodes.rbegin() && gradients_[node->outputs.front()] == kNoValue) continue;
    block_ = node->block;
    node->op->backward(*this, *node);
  }
}

TrainingGraph differentiate(Graph model) {
  TrainingGraph graph{std::move(model), {}};
  Backward(graph).run();
  fuse_products(graph);
  fuse_around_fp8(graph);
  return graph;
}

}  // namespace spillway
