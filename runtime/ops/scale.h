#pragma once

#include "runtime/graph/graph.h"

namespace spillway::ops {

// factor * x. With a factor of 1 it is x itself.
ValueId scale(Graph& graph, ValueId x, float factor);

}  // namespace spillway::ops
