#pragma once

#include "models/layers/layers.h"
#include "runtime/kernels/delta_shape.h"

namespace spillway {

// Gated DeltaNet with the tensors of Qwen3.5's linear_attn, added to the residual. `whole` counts the heads of all
// tensor ranks.
ValueId delta_net(const Layers& layers, ValueId x, const DeltaNet& whole, ValueId residual);

}  // namespace spillway
