#pragma once

#include <cstdint>
#include <vector>

#include "runtime/io/json.h"

namespace spillway {

enum class RopeType : uint8_t { kDefault, kLinear, kLlama3, kYarn };

// A config's rotary position settings, with every default filled in.
struct Rope {
  RopeType type = RopeType::kDefault;
  double theta = 10000;
  double factor = 1;
  int64_t original_positions = 0;  // llama3 and yarn.
  double slow_turns = 0;           // Pairs that turn less often over the original positions are slowed by `factor`,
  double fast_turns = 0;           // those that turn more often are kept, and those between are blended.
  bool whole_pairs = true;         // yarn: the blend starts and ends at a whole pair.
  double scale = 1;                // yarn: multiplies the sine and the cosine.
};

Rope read_rope(const Json& config, double default_theta, int64_t max_positions);

// Writes the settings that were read from `source` into `config`, in the spelling of transformers 4.
void respell_rope(const Json& source, const Rope& rope, nlohmann::json& config);

// Radians a position for each pair of a head.
std::vector<float> rope_frequencies(const Rope& rope, int head_size);

}  // namespace spillway
