#pragma once

#include <string>

#include "runtime/kernels/backend.h"

namespace spillway {

// A table of the GPU's rates at decoding weights, casting to fp8, and dense and grouped products in bf16 and fp8.
std::string measure_products(Backend& backend);

}  // namespace spillway
