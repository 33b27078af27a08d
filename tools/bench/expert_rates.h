#pragma once

#include <string>

#include "runtime/kernels/backend.h"

namespace spillway {

// A table of the experts' products for a layer of Qwen3 30B-A3B, by each kernel that the GPU has.
std::string measure_experts(Backend& backend);

}  // namespace spillway
