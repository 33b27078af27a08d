#pragma once

#include <span>
#include <string>

#include "runtime/base/dtype.h"

namespace spillway {

// Fails if one of a tensor's values is not finite, or would not be as that type.
void require_finite_in(DType type, const std::string& tensor, std::span<const float> values);

// Moves each value to one of its two neighbours in that type, so that the mean is kept. One that the type holds stays.
// `first` is the index of the first in its tensor.
void round_randomly(std::span<float> values, DType type, uint64_t seed, const std::string& tensor, int64_t first);

}  // namespace spillway
