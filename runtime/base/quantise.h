#pragma once

// Between values and codes, in host memory and on the calling thread.

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/base/encoding.h"

namespace spillway {

// Stores whole groups as the elements from `at` on. nf4 gives the codes and scales that bitsandbytes does, fp8 maps a
// group's largest magnitude to 448, and mxfp4 takes the least scale that holds it.
void quantise(Codes codes, std::span<const float> values, std::byte* blocks, int64_t at);

// The elements from `first` on, as a product reads them.
void dequantise(const Encoding& encoding, const std::byte* blocks, int64_t first, std::span<float> out);

}  // namespace spillway
