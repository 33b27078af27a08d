#pragma once

// The operations that GPT-2 and BERT have and Llama has not.

#include "runtime/graph/graph.h"
#include "runtime/kernels/gelu.h"

namespace spillway::ops {

ValueId layer_norm(Graph& graph, ValueId x, ValueId weight, ValueId bias, float epsilon);

ValueId gelu(Graph& graph, ValueId x, Gelu kind);

// Adds to each token its position's row of the table, and the first row of `token_types` if there is one. A row that is
// longer than the table is refused.
ValueId add_positions(Graph& graph, ValueId x, ValueId table, ValueId token_types = kNoValue);

}  // namespace spillway::ops
