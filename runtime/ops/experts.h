#pragma once

// The operations of a mixture of experts. A slot is one choice of one token. A value with a row a slot is declared
// top_k times as wide as those rows, and has them sorted by expert. No token is dropped.

#include <string>
#include <vector>

#include "runtime/graph/graph.h"
#include "runtime/kernels/gating.h"

namespace spillway::ops {

struct Router {
  int top_k = 0;
  bool normalise = true;
  float balance_weight = 0;  // Of this router's balance loss, as a mean over the step's tokens.
};

struct Routes {
  int top_k = 0;
  ValueId weights = kNoValue;  // fp32, for each slot in the tokens' order.
  ValueId places = kNoValue;   // int32: where each of these slots lies when sorted.
  ValueId counts = kNoValue;   // One row of int32: each expert's slots.
  ValueId experts = kNoValue;  // int32: each slot's, in the tokens' order.
  ValueId sources = kNoValue;  // int32: the inverse of `places`.
};

// Chooses each token's experts, and adds a balance loss to the graph: for each row, the number of experts times the sum
// over them of slots a token times mean probability. Rows are weighted by their length.
Routes route(Graph& graph, ValueId logits, const Router& router);

// The same routes, with each slot's weight multiplied by its expert's element of `scales`.
Routes scale_routes(Graph& graph, Routes routes, ValueId scales);

// Each token's row, once for each of its slots.
ValueId dispatch(Graph& graph, ValueId x, const Routes& routes);

// The slots of this rank's experts, from all ranks, sorted by expert. Without expert parallelism they are its own.
struct HeldSlots {
  ValueId slots = kNoValue;
  ValueId counts = kNoValue;
  int slots_a_token = 0;  // The room that the worst routing needs.
  ValueId all_counts = kNoValue;
};

HeldSlots send_to_experts(Graph& graph, ValueId slots, const Routes& routes);
ValueId return_from_experts(Graph& graph, const HeldSlots& held, const Routes& routes);

struct GroupedLinear {
  std::string name;
  std::vector<ValueId> weights;  // One below the other, they are each expert's matrix in turn.
  ValueId counts = kNoValue;     // These alone say how many rows each expert has, and so how many there are.
  int slots_a_token = 0;         // The room that the values have.
  bool allows_fp8 = false;       // Adapters do not.
};

ValueId grouped_linear(Graph& graph, ValueId slots, const GroupedLinear& linear);

// grouped_linear's op without fp8, or its derivative's. For an op that makes their nodes.
//   slots or the result's gradient, counts, weights... -> out
std::shared_ptr<const Op> grouped_linear_op(const Graph& graph, const GroupedLinear& linear, bool backward);

// Adds to each slot its expert's row of `biases`, in place, so `held.slots` must be the result of the node just before.
// `biases` has a row for every expert of every rank. Of partial sums, only the first tensor rank's get them.
ValueId add_expert_biases(Graph& graph, const HeldSlots& held, ValueId biases);

// As ops::glu, for each slot. `counts`, if given, says how many slots are in use.
ValueId slot_glu(Graph& graph, ValueId gate_up, const Gating& gating, int slots_a_token, ValueId counts = kNoValue);

// The same times each slot's weight, for slots that are on their tokens' rank. Gate and up stand side by side.
ValueId weighted_glu(Graph& graph, ValueId gate_up, const Gating& gating, const Routes& routes);

// The residual plus the sum of each token's slots, weighted unless the routes have no weights.
ValueId combine(Graph& graph, ValueId slots, const Routes& routes, ValueId residual);

// slots, places, weights, addend -> out
std::shared_ptr<const Op> combine_op(const Routes& routes);

// Such a value with its true rows.
inline Matrix by_slot(const Matrix& matrix, int slots_a_token) {
  return {matrix.data, matrix.type, matrix.rows * slots_a_token, matrix.cols / slots_a_token};
}

}  // namespace spillway::ops
