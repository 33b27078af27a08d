#pragma once

#include "models/hf/tensor_names.h"
#include "models/layers/layers.h"

namespace spillway {

struct Experts {
  int count = 0;
  int top_k = 0;
  int64_t intermediate = 0;
  bool normalise = true;    // The weights of a token's experts sum to 1.
  std::vector<int> layers;  // Those that have experts, ascending.
};

// A mixture of gated MLPs of x, added to the residual. The experts' gate and up projections are one parameter and their
// down projections another.
ValueId expert_mlp(const Layers& mixture, ValueId x, const Experts& experts, const ExpertNames& names,
                   ValueId residual);

}  // namespace spillway
