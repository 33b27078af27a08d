#pragma once

#include "runtime/ops/experts.h"

namespace spillway::ops {

// Experts without biases or adapters, on their tokens' rank.
struct ExpertMlp {
  GroupedLinear gate_up;
  GroupedLinear down;
  Gating gating;
};

// Whether the device's products can gather, gate and weight for such experts.
bool fuses(const Graph& graph, const ExpertMlp& mlp);

// What dispatch, grouped_linear, weighted_glu, grouped_linear and combine make, for experts that fuse. Neither x nor
// the result's gradient is ever copied to the slots.
ValueId fused_expert_mlp(Graph& graph, ValueId x, const Routes& routes, const ExpertMlp& mlp, ValueId residual);

}  // namespace spillway::ops
