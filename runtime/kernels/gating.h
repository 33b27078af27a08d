#pragma once

#include <limits>

namespace spillway {

// The activation x * sigmoid(x * (linear + cubic * x^2)), which covers SiLU and GELU's tanh form, and how a gated MLP
// joins it with its other half: activation(min(gate, limit)) * (clamp(up, limit) + up_offset).
struct Gating {
  float linear = 1;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
  bool interleaved = false;  // Gate and up alternate. Otherwise they stand side by side.

  static constexpr Gating gelu() { return {1.5957691F, 1.5957691F * 0.044715F}; }
  constexpr bool is_simple() const { return !interleaved && limit == Gating{}.limit && up_offset == 0; }
};

}  // namespace spillway
