#pragma once

#include "models/hf/tensor_names.h"
#include "models/layers/layers.h"
#include "runtime/ops/experts.h"

namespace spillway {

struct Experts {
  int count = 0;
  int top_k = 0;
  int64_t intermediate = 0;
  bool normalise = true;    // The weights of a token's experts sum to 1.
  std::vector<int> layers;  // Those that have experts, ascending.
  Gating gating;            // If it is interleaved, gate and up are one matrix.
  bool bias = false;
};

// The routes that the router `name` gives. It has a bias if the experts have.
ops::Routes route_by(const Layers& layers, const std::string& name, ValueId x, const Experts& experts);

// The routed mixture of gated MLPs of x, added to the residual if there is one. The experts' gate and up projections
// are one parameter and their down projections another.
ValueId apply_experts(const Layers& mixture, ValueId x, ops::Routes routes, const Experts& experts,
                      const ExpertNames& names, ValueId residual);

// Both, with a router named gate.
ValueId expert_mlp(const Layers& mixture, ValueId x, const Experts& experts, const ExpertNames& names,
                   ValueId residual);

}  // namespace spillway
