#pragma once

#include "runtime/graph/graph.h"
#include "runtime/kernels/delta_shape.h"

namespace spillway::ops {

struct DeltaInputs {
  ValueId projected;  // q, k, v and z; then b and a, unless `gates` has them.
  ValueId gates;
  ValueId convolution, log_rates, step_biases, norm_weight;
};

// All of Gated DeltaNet between its projections; runtime/kernels/delta_net.h has the formulas.
ValueId delta_net(Graph& graph, const DeltaInputs& inputs, const DeltaNet& shape);

}  // namespace spillway::ops
