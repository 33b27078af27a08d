#pragma once

#include <cmath>

namespace spillway {

inline float exact_sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace spillway
