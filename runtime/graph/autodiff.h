#pragma once

#include <utility>
#include <vector>

#include "runtime/graph/graph.h"

namespace spillway {

// A model with the nodes of its backward pass.
struct TrainingGraph {
  Graph model;                 // Its values include those of the backward pass. Its last node is the loss.
  std::vector<Node> backward;  // The first of them also computes the loss, so training never runs the loss node itself.
};

TrainingGraph differentiate(Graph model);

// What an op needs to write down its derivative.
class Backward {
 public:
  explicit Backward(TrainingGraph& graph);

  const Graph& graph() const { return graph_.model; }

  // Whether a trainable weight lies behind the value.
  bool wants(ValueId value) const { return value != kNoValue && wanted_[value]; }

  // Removes and returns what has been summed of a value's gradient so far, or kNoValue.
  ValueId take(ValueId value);
  // Whether it is also the gradient of a value that has not taken it yet.
  bool is_shared(ValueId gradient) const;
  // A new activation for a gradient of `value`, or the place of a weight's gradient; kNoValue if none is wanted.
  ValueId gradient_like(ValueId value);
  // The same for a kernel that writes an activation's gradient whether or not it is wanted.
  ValueId room_for_gradient(ValueId value);
  // Adds a term to an activation's gradient.
  void give(ValueId value, ValueId term);

  ValueId add_value(Value value) { return graph_.model.add_value(std::move(value)); }
  void add_node(Node node);
  // Those added so far, and the block of the next, for an op that joins an earlier one.
  std::vector<Node>& nodes() { return graph_.backward; }
  int block() const { return block_; }
  void run();

 private:
  TrainingGraph& graph_;
  std::vector<bool> wanted_;
  std::vector<ValueId> gradients_;
  int block_ = 0;
};

}  // namespace spillway
