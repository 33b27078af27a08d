#pragma once

#include <string>

#include "runtime/kernels/backend.h"

namespace spillway {

// A table of each memory-bound kernel's bandwidth, at Llama-2-7B's shapes and 16,384 tokens in bf16, beside a plain
// copy.
std::string measure_kernels(Backend& backend);

}  // namespace spillway
