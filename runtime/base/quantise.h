#pragma once

// Between values and codes, in host memory and on the calling thread.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "runtime/base/encoding.h"
#include "runtime/base/tensor_source.h"

namespace spillway {

// Stores whole groups as the elements from `at` on. nf4 gives the codes and scales that bitsandbytes does, fp8 maps a
// group's largest magnitude to 448, and mxfp4 takes the least scale that holds it.
void quantise(Codes codes, std::span<const float> values, std::byte* blocks, int64_t at);

// The elements from `first` on, as a product reads them.
void dequantise(const Encoding& encoding, const std::byte* blocks, int64_t first, std::span<float> out);

// The same for a tensor whose codes are elsewhere. It asks for the groups that hold those elements, a piece at a time.
void dequantise_from(const Encoding& encoding, int64_t first, std::span<float> out,
                     const std::function<void(int64_t first, const CodeRun&)>& read_codes);

}  // namespace spillway
