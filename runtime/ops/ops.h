#pragma once

// The operations that models are written in. Each adds nodes to the graph and returns the result.

#include <memory>
#include <string>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/kernels/attention_shape.h"
#include "runtime/kernels/gating.h"
#include "runtime/kernels/rotary.h"
#include "runtime/ops/dropout.h"
#include "runtime/ops/norm.h"

namespace spillway::ops {

// Looks up the micro-batch's ids. Looking up `padding_id` sends the table no gradient.
ValueId embedding(Graph& graph, ValueId table, int32_t padding_id = -1);

struct Linear {
  std::string name;
  std::vector<ValueId> weights;  // Their outputs stand side by side.
  std::vector<ValueId> biases;   // None, or as wide together as the weights are high.
  ValueId residual = kNoValue;   // Added to the result.
  Recompute dropped_at = Recompute::kAll;
  bool transposed = false;  // There is one weight, and it is stored inputs x outputs.
  bool allows_fp8 = false;  // Routers and adapters do not.
};

inline Sharding transposed(Sharding sharding) {
  if (sharding == Sharding::kRows) return Sharding::kColumns;
  return sharding == Sharding::kColumns ? Sharding::kRows : sharding;
}

ValueId linear(Graph& graph, ValueId x, const Linear& linear);

// A bias on its own, for a product whose partial sums must be added up first.
ValueId add_bias(Graph& graph, ValueId x, ValueId bias);

// Rotates queries and keys in place, so `qkv` must be the result of the node just before.
ValueId rope(Graph& graph, ValueId qkv, const AttentionShape& shape, const Rotary& rotary);

// Attention within each row. `sinks` is a weight with a value for each of this rank's query heads: the score of one
// more key, which is not scaled and whose value is zero.
ValueId attention(Graph& graph, ValueId qkv, const AttentionShape& shape, const DropoutSite& dropout = {},
                  ValueId sinks = kNoValue);

// The middle of a gated MLP, which halves the width.
ValueId glu(Graph& graph, ValueId gate_up, const Gating& gating = {});

// x * sigmoid(gate). The gate is as wide as x, or one number a token.
ValueId sigmoid_gate(Graph& graph, ValueId x, ValueId gate);

ValueId add(Graph& graph, ValueId a, ValueId b);
std::shared_ptr<const Op> add_op();

// The output head and each target's cross-entropy, in slices so that all logits never exist at once.
void head_loss(Graph& graph, ValueId x, ValueId weight, ValueId bias = kNoValue);

}  // namespace spillway::ops
