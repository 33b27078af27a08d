#include "models/hf/rope.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace spillway {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

Json first_set(const Json& preferred, const Json& other) { return preferred.is_set() ? preferred : other; }

// Several yarn settings take 0 to mean "not given".
double nonzero_or(const Json& value, double fallback) {
  return value.is_set() && value.number() != 0 ? value.positive() : fallback;
}

RopeType read_type(const Json& settings, const RopeDefaults& defaults) {
  const Json type = first_set(settings["rope_type"], settings["type"]);
  const std::string name = type.is_set() ? type.text() : "default";
  if (name == "default") return RopeType::kDefault;
  if (defaults.long_after > 0) {
    if (name == "longrope" || name == "su" || name == "yarn") return RopeType::kLong;  // Its earlier names.
    type.reject("the RoPE types of this family are default and longrope");
  }
  if (name == "linear") return RopeType::kLinear;
  if (name == "llama3") return RopeType::kLlama3;
  if (name == "yarn") return RopeType::kYarn;
  if (name == "proportional") return RopeType::kProportional;
  type.reject("the RoPE types that can be trained are default, linear, llama3, yarn and proportional");
}

int read_pairs(const Json& share, const Rope& rope, const RopeDefaults& defaults) {
  const double turned = share.is_set() ? share.positive() : (defaults.turned_share > 0 ? defaults.turned_share : 1);
  if (turned != 1 && defaults.turned_share == 0 && rope.type != RopeType::kProportional)
    share.reject("this family rotates the whole of each head");
  const int width = turned > 1 ? 0 : static_cast<int>(turned * rope.head_size);
  if (width < 2 || (width % 2 != 0 && rope.type != RopeType::kProportional))
    share.reject(fmt::format("it must give an even number of a head's {} elements, and at least 2", rope.head_size));
  return width / 2;
}

std::vector<float> read_factors(const Json& list, int pairs) {
  std::vector<float> factors;
  for (const Json& factor : list.items(pairs)) factors.push_back(static_cast<float>(factor.positive()));
  if (std::ssize(factors) != pairs) list.reject(fmt::format("it must have an item for each of the {} pairs", pairs));
  return factors;
}

void read_long(const Json& settings, Rope& rope) {
  rope.short_factors = read_factors(settings["short_factor"], rope.pairs);
  rope.long_factors = read_factors(settings["long_factor"], rope.pairs);
  if (rope.factor > 1)
    rope.scale = std::sqrt(1 + std::log(rope.factor) / std::log(std::max<int64_t>(rope.original_positions, 2)));
  if (const Json given = settings["attention_factor"]; given.is_set()) rope.scale = given.positive();
}

void read_llama3(const Json& settings, Rope& rope) {
  rope.slow_turns = settings["low_freq_factor"].positive();
  rope.fast_turns = settings["high_freq_factor"].positive();
  if (rope.fast_turns <= rope.slow_turns) settings["high_freq_factor"].reject("it must be above low_freq_factor");
}

void read_yarn(const Json& settings, Rope& rope) {
  rope.slow_turns = nonzero_or(settings["beta_slow"], 1);
  rope.fast_turns = nonzero_or(settings["beta_fast"], 32);
  const Json truncate = settings["truncate"];
  rope.whole_pairs = !truncate.exists() || (truncate.is_set() && truncate.boolean());

  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0)); };
  const double numerator = nonzero_or(settings["mscale"], 0);
  const double denominator = nonzero_or(settings["mscale_all_dim"], 0);
  rope.scale = numerator != 0 && denominator != 0 ? gain(numerator) / gain(denominator) : gain(1);
  if (const Json given = settings["attention_factor"]; given.is_set()) rope.scale = given.positive();
}

// An angle is a frequency times a position of up to millions, so a last bit shows in the result. The functions below
// therefore round to fp32 wherever PyTorch does, which also divides a number by a tensor through the reciprocal.
float fp32(double value) { return static_cast<float>(value); }

float llama3_frequency(const Rope& rope, float plain) {
  const auto positions = static_cast<double>(rope.original_positions);
  const float wavelength = 1 / plain * fp32(kTurn);
  if (wavelength < fp32(positions / rope.fast_turns)) return plain;
  if (wavelength > fp32(positions / rope.slow_turns)) return plain / fp32(rope.factor);
  const float turns = 1 / wavelength * fp32(positions);
  const float kept = (turns - fp32(rope.slow_turns)) / fp32(rope.fast_turns - rope.slow_turns);
  return (1 - kept) * plain / fp32(rope.factor) + kept * plain;
}

float yarn_frequency(const Rope& rope, float period, int pair, int head_size) {
  const auto pair_that_turns = [&](double turns) {
    const auto positions = static_cast<double>(rope.original_positions);
    return head_size * std::log(positions / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  double begin = pair_that_turns(rope.fast_turns);
  double end = pair_that_turns(rope.slow_turns);
  begin = std::max(rope.whole_pairs ? std::floor(begin) : begin, 0.0);
  end = std::min(rope.whole_pairs ? std::ceil(end) : end, head_size - 1.0);
  if (begin == end) end += 0.001;
  const float kept = 1 - std::clamp((static_cast<float>(pair) - fp32(begin)) / fp32(end - begin), 0.0F, 1.0F);
  return 1 / (fp32(rope.factor) * period) * (1 - kept) + 1 / period * kept;
}

// `outer` has the keys that transformers 4 kept beside the settings.
Rope read_settings(const Json& settings, const Json& outer, const Json& theta, const RopeDefaults& defaults,
                   int head_size, int64_t max_positions) {
  Rope rope{.type = read_type(settings, defaults), .theta = defaults.theta, .head_size = head_size};
  rope.pairs = read_pairs(first_set(settings["partial_rotary_factor"], outer["partial_rotary_factor"]), rope, defaults);
  if (theta.is_set()) {
    rope.theta = theta.number();
    if (rope.theta <= 1) theta.reject("it must be above 1");
  }
  if (rope.type == RopeType::kDefault) return rope;

  // Here the outer key wins, unlike above.
  const Json outer_original = outer["original_max_position_embeddings"];
  const Json original = first_set(outer_original, settings["original_max_position_embeddings"]);
  rope.original_positions = original.is_set() ? original.integer(1, int64_t{1} << 40) : max_positions;
  if (rope.type == RopeType::kLong && !outer_original.is_set()) rope.original_positions = defaults.long_after;
  const Json factor = settings["factor"];
  if (!factor.is_set() && (rope.type == RopeType::kLong || (rope.type == RopeType::kYarn && factor.exists()))) {
    rope.factor = static_cast<double>(max_positions) / static_cast<double>(rope.original_positions);
  } else if (factor.is_set() || rope.type != RopeType::kProportional) {
    rope.factor = factor.positive();
  }
  if (rope.type == RopeType::kLlama3) read_llama3(settings, rope);
  if (rope.type == RopeType::kYarn) read_yarn(settings, rope);
  if (rope.type == RopeType::kLong) read_long(settings, rope);
  return rope;
}

}  // namespace

// rope_scaling (transformers 4) unless it is empty, and then rope_parameters (5).
Json rope_settings_of(const Json& config, const RopeDefaults& defaults) {
  if (!config["rope_scaling"].keys().empty()) return config["rope_scaling"];
  const Json settings = config["rope_parameters"];
  return settings.is_set() || defaults.settings == nullptr ? settings
                                                           : Json::parse(defaults.settings, "RoPE's defaults");
}

Rope read_rope(const Json& config, const RopeDefaults& defaults, int head_size, int64_t max_positions) {
  const Json settings = rope_settings_of(config, defaults);
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (settings[layer_type].exists()) settings.reject("all layers of this family must share one RoPE setting");
  }
  return read_settings(settings, config, first_set(settings["rope_theta"], config["rope_theta"]), defaults, head_size,
                       max_positions);
}

Rope read_layer_rope(const Json& config, const std::string& layer_type, const Json& theta, const RopeDefaults& defaults,
                     int head_size, int64_t max_positions) {
  const Json by_type = config["rope_parameters"];
  for (const std::string& key : by_type.keys()) {
    if (!key.ends_with("_attention"))
      by_type.reject("this family needs one for full_attention and one for sliding_attention");
  }
  Json settings = by_type[layer_type];
  if (!by_type.is_set() && defaults.settings != nullptr) settings = Json::parse(defaults.settings, "RoPE's defaults");
  const Json own_theta = settings["rope_theta"];
  if (const Json older = config["rope_scaling"]; layer_type == "full_attention" && !older.keys().empty()) {
    for (const std::string& key : settings.keys()) {
      if (key != "rope_theta" && key != "rope_type" && !older[key].exists())
        older.reject("it would be mixed with rope_parameters; give one of the two");
    }
    settings = older;
  }
  return read_settings(settings, by_type["none"], first_set(settings["rope_theta"], first_set(own_theta, theta)),
                       defaults, head_size, max_positions);
}

// transformers 5 reads the older spelling too, while 4 would silently ignore rope_parameters. Writing only the older
// one leaves no two copies to disagree after an edit.
void respell_rope(const Json& source, const Rope& rope, nlohmann::json& config) {
  config.erase("rope_parameters");
  config["rope_theta"] = rope.theta;
  config["rope_scaling"] = nullptr;
  if (rope.type == RopeType::kDefault) return;

  nlohmann::json scaling = rope_settings_of(source, {}).value();
  if (scaling["rope_type"].is_null()) scaling["rope_type"] = scaling["type"];
  // Given both, version 4 goes by this key and version 5 by the other.
  scaling.erase("type");
  scaling.erase("rope_theta");
  if (rope.type != RopeType::kProportional) scaling.erase("partial_rotary_factor");
  scaling["factor"] = rope.factor;
  if (rope.type == RopeType::kLlama3 || rope.type == RopeType::kYarn)
    scaling["original_max_position_embeddings"] = rope.original_positions;
  config["rope_scaling"] = scaling;
}

Rotary rotary_of(const Rope& rope) {
  // The proportional type pairs the halves of the whole head, and leaves its last pairs still.
  const int width = rope.type == RopeType::kProportional ? rope.head_size : 2 * rope.pairs;
  Rotary rotary{.frequencies = std::vector<float>(width / 2),
                .scale = fp32(rope.scale),
                .trained_positions = static_cast<int32_t>(std::min<int64_t>(rope.original_positions, INT32_MAX))};
  for (int pair = 0; pair < rope.pairs; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(width);
    const float period = fp32(std::pow(double{fp32(rope.theta)}, double{exponent}));  // Positions a radian.
    float& frequency = rotary.frequencies[pair] = 1 / period;
    if (rope.type == RopeType::kLinear || rope.type == RopeType::kProportional) frequency /= fp32(rope.factor);
    if (rope.type == RopeType::kLlama3) frequency = llama3_frequency(rope, frequency);
    if (rope.type == RopeType::kYarn) frequency = yarn_frequency(rope, period, pair, width);
    if (rope.type == RopeType::kLong) {
      frequency = 1 / (rope.short_factors[pair] * period);
      rotary.long_frequencies.push_back(1 / (rope.long_factors[pair] * period));
    }
  }
  return rotary;
}

}  // namespace spillway
