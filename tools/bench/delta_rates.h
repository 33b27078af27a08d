#pragma once

#include <string>

#include "runtime/kernels/backend.h"

namespace spillway {

// A table of the time of each stage of Gated DeltaNet, for a layer of Qwen3.5 9B in bf16. delta_peer.py makes the same
// table for flash-linear-attention.
std::string measure_delta_net(Backend& backend);

}  // namespace spillway
