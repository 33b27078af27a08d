#include "models/hf/rope.h"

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

RopeType read_type(const Json& settings) {
  const Json type = first_set(settings["rope_type"], settings["type"]);
  const std::string name = type.is_set() ? type.text() : "default";
  if (name == "default") return RopeType::kDefault;
  if (name == "linear") return RopeType::kLinear;
  if (name == "llama3") return RopeType::kLlama3;
  if (name == "yarn") return RopeType::kYarn;
  type.reject("the RoPE types that can be trained are default, linear, llama3 and yarn");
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

// rope_scaling (transformers 4) unless it is empty, and then rope_parameters (5).
Json rope_settings_of(const Json& config) {
  return config[config["rope_scaling"].keys().empty() ? "rope_parameters" : "rope_scaling"];
}

}  // namespace

Rope read_rope(const Json& config, double default_theta, int64_t max_positions) {
  const Json settings = rope_settings_of(config);
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (settings[layer_type].exists()) settings.reject("all layers must share one RoPE setting");
  }
  const Json part = first_set(settings["partial_rotary_factor"], config["partial_rotary_factor"]);
  if (part.is_set() && part.number() != 1) part.reject("only models that rotate the whole of each head can be trained");

  Rope rope{.type = read_type(settings), .theta = default_theta};
  if (const Json theta = first_set(settings["rope_theta"], config["rope_theta"]); theta.is_set()) {
    rope.theta = theta.number();
    if (rope.theta <= 1) theta.reject("it must be above 1");
  }
  if (rope.type == RopeType::kDefault) return rope;

  // Here the outer key wins, unlike above.
  const Json original =
      first_set(config["original_max_position_embeddings"], settings["original_max_position_embeddings"]);
  rope.original_positions = original.is_set() ? original.integer(1, int64_t{1} << 40) : max_positions;
  const Json factor = settings["factor"];
  const bool implied = rope.type == RopeType::kYarn && factor.exists() && !factor.is_set();
  rope.factor =
      implied ? static_cast<double>(max_positions) / static_cast<double>(rope.original_positions) : factor.positive();
  if (rope.type == RopeType::kLlama3) read_llama3(settings, rope);
  if (rope.type == RopeType::kYarn) read_yarn(settings, rope);
  return rope;
}

// transformers 5 reads the older spelling too, while 4 would silently ignore rope_parameters. Writing only the older
// one leaves no two copies to disagree after an edit.
void respell_rope(const Json& source, const Rope& rope, nlohmann::json& config) {
  config.erase("rope_parameters");
  config["rope_theta"] = rope.theta;
  config["rope_scaling"] = nullptr;
  if (rope.type == RopeType::kDefault) return;

  nlohmann::json scaling = rope_settings_of(source).value();
  if (scaling["rope_type"].is_null()) scaling["rope_type"] = scaling["type"];
  // Given both, version 4 goes by this key and version 5 by the other.
  scaling.erase("type");
  scaling.erase("rope_theta");
  scaling.erase("partial_rotary_factor");
  scaling["factor"] = rope.factor;
  if (rope.type != RopeType::kLinear) scaling["original_max_position_embeddings"] = rope.original_positions;
  config["rope_scaling"] = scaling;
}

std::vector<float> rope_frequencies(const Rope& rope, int head_size) {
  std::vector<float> frequencies(head_size / 2);
  for (int pair = 0; pair < head_size / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
    const float period = fp32(std::pow(double{fp32(rope.theta)}, double{exponent}));  // Positions a radian.
    float& frequency = frequencies[pair] = 1 / period;
    if (rope.type == RopeType::kLinear) frequency /= fp32(rope.factor);
    if (rope.type == RopeType::kLlama3) frequency = llama3_frequency(rope, frequency);
    if (rope.type == RopeType::kYarn) frequency = yarn_frequency(rope, period, pair, head_size);
  }
  return frequencies;
}

}  // namespace spillway
