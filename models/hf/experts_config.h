#pragma once

#include "models/families/decoder_config.h"
#include "models/hf/family.h"

namespace spillway {

// The experts of a decoder whose sizes are already read.
ExpertsConfig read_experts(const Json& config, Experts family, const DecoderConfig& decoder);

}  // namespace spillway
