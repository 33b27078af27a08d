#include "chunks/state/random_weights.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "chunks/state/random_codes.h"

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
  const Tensor& tensor = tensors_.at(name);
  const Initializer initializer = tensor.initializer;  // Copies, which the stores below cannot be taken to change.
  const RandomKey key = tensor.key;
  const float* quantiles = quantiles_.data();
  const auto value = [=](uint64_t random) {
    return initializer.mean + initializer.deviation * quantiles[random % kLevels];
  };
  const auto single = [&](int64_t index) { return value(key.with(index / 4).value >> (index % 4 * 16)); };
  const int64_t end = first + std::ssize(out);
  int64_t next = first;
  for (; next < end && next % 4 != 0; ++next) out[next - first] = single(next);
  for (; next + 4 <= end; next += 4) {
    const uint64_t random = key.with(static_cast<uint64_t>(next) / 4).value;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) out[next - first + i] = value(random >> (i * 16));
  }
  for (; next < end; ++next) out[next - first] = single(next);
  const int64_t cols = tensor.cols;
  for (int64_t index = std::max(first, initializer.zero_row * cols);
       index < std::min(end, (initializer.zero_row + 1) * cols); ++index) {
    out[index - first] = 0;
  }
}

void RandomWeights::read_codes(const std::string& name, int64_t first, const CodeRun& out) const {
  const Tensor& tensor = tensors_.at(name);
  draw_codes(tensor.key, tensor.initializer.deviation, first, out);
}

}  // namespace spillway
