#pragma once

// The base of a LoRA run with fp8 products. Those see a frozen weight only in e4m3, so it is cast once, as it is
// loaded, and then takes half the memory and half the time on the link. Unlike a quantised base it stands for the
// stored values.

#include <functional>
#include <memory>

#include "runtime/graph/graph.h"

namespace spillway {

// For GraphOptions::codes_of, from the same graph without codes: fp8 for the frozen weights of its fp8 products.
std::function<Codes(const std::string&)> precast_codes(const Graph& plain);

// `source`, whose fp8 codes are its values in `type` over powers of two. A product's scale is one too, so its cast only
// shifts their exponents.
std::shared_ptr<const TensorSource> with_precast_codes(std::shared_ptr<const TensorSource> source, DType type);

}  // namespace spillway
