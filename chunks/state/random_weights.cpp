#include "chunks/state/random_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace spillway {
namespace {

constexpr int kLevels = 1 << 16;

// Newton's method, walking outwards from the median.
std::vector<float> normal_quantiles() {
  std::vector<float> quantiles(kLevels);
  double x = 0;
  for (int i = kLevels / 2; i < kLevels; ++i) {
    const double tail = (kLevels - i - 0.5) / kLevels;
    for (double step = 1; std::abs(step) > 1e-7; x += step) {
      const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
      step = (std::erfc(x / std::numbers::sqrt2) / 2 - tail) / density;
    }
    quantiles[i] = static_cast<float>(x);
    quantiles[kLevels - 1 - i] = -quantiles[i];
  }
  return quantiles;
}

}  // namespace

RandomWeights::RandomWeights(std::span<const Parameter> parameters, uint64_t seed) : quantiles_(normal_quantiles()) {
  for (const Parameter& parameter : parameters) {
    for (const TensorInfo& part : parameter.parts) {
      RandomKey key{seed};
      for (const char letter : part.name) key = key.with(static_cast<unsigned char>(letter));
      tensors_[part.name] = {parameter.initializer, parameter.cols, key};
    }
  }
}

void RandomWeights::read(const std::string& name, int64_t first, std::span<float> out) const {
  const auto& [initializer, cols, key] = tensors_.at(name);
  const int64_t end = first + std::ssize(out);
  for (int64_t group = first / 4; group * 4 < end; ++group) {
    uint64_t random = key.with(group).value;
    for (int64_t index = group * 4; index < group * 4 + 4; ++index, random >>= 16) {
      if (index < first || index >= end) continue;
      out[index - first] = initializer.mean + initializer.deviation * quantiles_[random % kLevels];
    }
  }
  for (int64_t index = std::max(first, initializer.zero_row * cols);
       index < std::min(end, (initializer.zero_row + 1) * cols); ++index) {
    out[index - first] = 0;
  }
}

}  // namespace spillway
