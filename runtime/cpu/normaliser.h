#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/base/numeric.h"

namespace spillway {

// What turns a row of logits into its softmax.
struct Normaliser {
  float largest;
  float sum;  // Of exp(x - largest).

  float probability(float x) const { return std::exp(x - largest) / sum; }
};

template <class T>
Normaliser normaliser(const T* x, int64_t count) {
  float largest = -INFINITY;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, widen(x[i]));
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::exp(widen(x[i]) - largest);
  return {largest, static_cast<float>(sum)};
}

}  // namespace spillway
