#pragma once

// The layers that GPT-2 and BERT share.

#include "models/layers/layers.h"
#include "runtime/ops/ops.h"

namespace spillway {

ValueId layer_norm(const Layers& layers, const std::string& name, ValueId x, float epsilon);

// Declares a projection with a bias. `sharding` is that of an outputs x inputs weight, however it is stored.
ops::Linear declare_dense(const Layers& layers, const std::string& name, int64_t inputs, int64_t outputs,
                          Sharding sharding, bool transposed, int segments = 1);

// residual + dropout(linear(x)), for a row-parallel projection.
ValueId add_back_with_dropout(const Layers& layers, const ops::Linear& linear, ValueId x, float rate, ValueId residual);

}  // namespace spillway
