#pragma once

// The terms of a p-norm, for both backends.

#include <cmath>

#include "runtime/base/numeric.h"

namespace spillway {

enum class Power : uint8_t { kSquare, kLargest, kOther };

template <class Body>
void with_power(double p, const Body& body) {
  if (p == 2) {
    body.template operator()<Power::kSquare>();
  } else if (std::isinf(p)) {
    body.template operator()<Power::kLargest>();
  } else {
    body.template operator()<Power::kOther>();
  }
}

template <Power kPower>
SPILLWAY_INLINE double power_term(float value, double p) {
  const double magnitude = fabsf(value);
  if constexpr (kPower == Power::kSquare) return magnitude * magnitude;
  return kPower == Power::kLargest ? magnitude : pow(magnitude, p);
}

// Keeps a NaN, which max would drop.
template <Power kPower>
SPILLWAY_INLINE double join(double a, double b) {
  if constexpr (kPower == Power::kLargest) return a >= b ? a : (b > a ? b : a + b);
  return a + b;
}

}  // namespace spillway
