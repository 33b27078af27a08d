#pragma once

// The nodes that linear() and grouped_linear() add in a graph with fp8 products.

#include <string>

#include "runtime/ops/experts.h"
#include "runtime/ops/ops.h"

namespace spillway::ops {

// Refuses a device, or a type on it, that has no such products.
void require_fp8(const Abilities& device, DType type);

// Empty if the product can be one of them.
std::string why_not_fp8(const Graph& graph, const Linear& linear);
std::string why_not_fp8(const Graph& graph, const GroupedLinear& linear, int64_t rows_an_expert);

// These make `out`, and return it.
ValueId add_fp8_linear(Graph& graph, ValueId x, const Linear& linear, ValueId out);
ValueId add_fp8_grouped_linear(Graph& graph, ValueId slots, const GroupedLinear& linear, ValueId out);

// Whether it is the product that add_fp8_linear() made, whose second input is an addend.
bool is_fp8_linear(const Op& op);

}  // namespace spillway::ops
