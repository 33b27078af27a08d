#pragma once

#include <cstdint>
#include <vector>

#include "runtime/io/json.h"
#include "runtime/kernels/rotary.h"

namespace spillway {

enum class RopeType : uint8_t { kDefault, kLinear, kLlama3, kYarn, kLong, kProportional };

// A config's rotary position settings, with every default filled in.
struct Rope {
  RopeType type = RopeType::kDefault;
  double theta = 10000;
  double factor = 1;
  int64_t original_positions = 0;  // llama3, yarn and longrope.
  double slow_turns = 0;           // Pairs that turn less often over the original positions are slowed by `factor`,
  double fast_turns = 0;           // those that turn more often are kept, and those between are blended.
  bool whole_pairs = true;         // yarn: the blend starts and ends at a whole pair.
  double scale = 1;                // yarn and longrope: multiplies the sine and the cosine.
  int head_size = 0;
  int pairs = 0;                     // That turn.
  std::vector<float> short_factors;  // longrope: what slows each pair in rows within the original positions,
  std::vector<float> long_factors;   // and in longer ones.
};

// What a family makes of settings that are left out, and what it allows.
struct RopeDefaults {
  double theta = 10000;
  const char* settings = nullptr;  // As JSON, for a config that has none.
  double turned_share = 0;         // Of each head. If 0, the family always turns the whole.
  int64_t long_after = 0;          // If not 0 the family has longrope, and this many original positions.
};

// The settings that all layers share.
Rope read_rope(const Json& config, const RopeDefaults& defaults, int head_size, int64_t max_positions);
Json rope_settings_of(const Json& config, const RopeDefaults& defaults);

// Those of the layers of one type, sliding_attention or full_attention. In the older spelling rope_scaling is for the
// latter alone, and `theta` is the key that gives this type's.
Rope read_layer_rope(const Json& config, const std::string& layer_type, const Json& theta, const RopeDefaults& defaults,
                     int head_size, int64_t max_positions);

// Writes the settings that were read from `source` into `config`, in the spelling of transformers 4.
void respell_rope(const Json& source, const Rope& rope, nlohmann::json& config);

Rotary rotary_of(const Rope& rope);

}  // namespace spillway
