#pragma once

#include "runtime/cuda/grouped_call.h"
#include "runtime/kernels/grouped_products.h"

namespace spillway {

// Fails if a matrix's rows are not aligned to 16 bytes.
GroupedCall call_of(const ExpertProducts& products);

}  // namespace spillway
