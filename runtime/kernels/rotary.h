#pragma once

#include <cstdint>
#include <vector>

namespace spillway {

// Turns, in each head, element i with element i + pairs, by position * frequencies[i]. The rest of the head stays.
struct Rotary {
  std::vector<float> frequencies;  // Radians a position, for each pair.
  float scale = 1;                 // Multiplies the sine and the cosine.

  int32_t trained_positions = 0;        // For the next two.
  std::vector<float> long_frequencies;  // If there are any, longer rows take them, from their first token on.
  float query_growth = 0;               // Queries are multiplied by 1 + this * ln(1 + position / trained_positions).
};

}  // namespace spillway
