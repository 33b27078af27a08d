#pragma once

#include "runtime/graph/graph.h"

namespace spillway::ops {

// factor * x, plus the residual if there is one.
ValueId scale(Graph& graph, ValueId x, float factor, ValueId residual = kNoValue);

// x times the one element of a Graph::constant.
ValueId scale_by(Graph& graph, ValueId x, ValueId constant);

}  // namespace spillway::ops
