#pragma once

// The grouped kernels take widths that are multiples of 8. Experts with a thin side of another width, such as adapters
// of rank 4, pass through padded copies.

#include "runtime/kernels/grouped_products.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/workspace.h"

namespace spillway::ops {

// Of experts whose matrices are rows x cols.
bool takes_padding(int64_t rows, int64_t cols);

// 0 for experts that need none. The weights, or their gradient, have `weight_type`.
int64_t padding_workspace(int64_t experts, int64_t rows, int64_t cols, int64_t slots, DType weight_type);

// kernel.multiply_experts(products), padded if they need it.
void multiply_padded(Kernels& kernels, GroupedProducts& kernel, const ExpertProducts& products, Workspace workspace);

}  // namespace spillway::ops
