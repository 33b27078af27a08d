#pragma once

#include "models/families/decoder_config.h"
#include "models/layers/layers.h"

namespace spillway {

// A decoder layer's second half as a mixture of experts, added to x. The experts' gate and up projections are one
// parameter and their down projections another.
ValueId expert_mlp(const Layers& layer, const DecoderConfig& config, ValueId x);

}  // namespace spillway
