#include "runtime/graph.h"

#include "runtime/error.h"

namespace spillway {

Graph::Graph(GraphOptions options) : options_(std::move(options)) {
  if (mesh().ranks() > 1) refuse("the mesh has {} ranks, but this release trains on one", mesh().ranks());
  for (const char* name : {"ids", "positions", "labels", "order", "row starts"}) {
    add_value({.name = name, .kind = Value::Kind::kInput, .index = static_cast<int>(values_.size())});
  }
  add_value({.name = "losses", .kind = Value::Kind::kLosses});
}

std::vector<ValueId> Graph::fused_parameters(const std::vector<TensorInfo>& parts, Initializer initializer,
                                             Sharding sharding) {
  std::vector<ValueId> weights;
  for (const TensorInfo& part : parts) {
    const bool trainable = !options_.is_frozen || !options_.is_frozen(part.name);
    if (weights.empty() || parameters_.back().trainable != trainable) {
      weights.push_back(add_value(
          {part.name, Value::Kind::kWeight, type(), 0, on_mesh(sharding), static_cast<int>(parameters_.size())}));
      parameters_.push_back({.initializer = initializer, .sharding = on_mesh(sharding), .trainable = trainable});
    }
    Parameter& parameter = parameters_.back();
    parameter.parts.push_back(part);
    if (part.shape.size() == 1) {
      parameter.rows = 1;
      parameter.cols += part.shape[0];
    } else {
      parameter.rows += part.shape[0];
      parameter.cols = element_count(part.shape) / part.shape[0];
    }
    values_.back().cols = parameter.cols;
  }
  return weights;
}

ValueId Graph::parameter(const TensorInfo& tensor, Initializer initializer, Sharding sharding) {
  return fused_parameters({tensor}, initializer, sharding).front();
}

ValueId Graph::add_value(Value value) {
  values_.push_back(std::move(value));
  return static_cast<ValueId>(values_.size() - 1);
}

ValueId Graph::activation(const std::string& name, int64_t cols, Sharding sharding) {
  if (blocks_.empty()) begin_block("model");
  return add_value({blocks_.back() + " " + name, Value::Kind::kActivation, type(), cols, sharding});
}

void Graph::add_node(Node node) {
  if (blocks_.empty()) begin_block("model");
  node.block = static_cast<int>(blocks_.size() - 1);
  nodes_.push_back(std::move(node));
}

void Graph::begin_block(std::string name) { blocks_.push_back(std::move(name)); }

Sharding Graph::on_mesh(Sharding sharding) const {
  return mesh().size(Axis::kTensor) == 1 ? Sharding::kReplicated : sharding;
}

ValueId Graph::redistribute(ValueId value, Sharding to) const {
  if (const Sharding from = values_[value].sharding; from != on_mesh(to)) {
    fail("no collective turns {}, which is {}, into {}", values_[value].name, name_of(from), name_of(to));
  }
  return value;
}

std::vector<TensorInfo> Graph::tensors() const {
  std::vector<TensorInfo> all;
  for (const Parameter& parameter : parameters_) all.insert(all.end(), parameter.parts.begin(), parameter.parts.end());
  return all;
}

}  // namespace spillway
