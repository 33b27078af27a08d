#include "models/hf/quantization.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <cstdlib>

#include "models/hf/config.h"
#include "models/hf/config_values.h"

namespace spillway {
namespace {

[[noreturn]] void reject_scheme(const Json& value) {
  value.reject(
      "of quantised folders, only bitsandbytes nf4, fp8 (e4m3) and mxfp4 can be read; use the model's bf16 release, "
      "with --base-dtype nf4 or fp8 for a LoRA run in little memory");
}

std::vector<std::string> skipped_modules(const Json& scheme) {
  std::vector<std::string> modules;
  for (const char* key : {"llm_int8_skip_modules", "modules_to_not_convert", "ignored_layers"}) {
    if (!scheme[key].is_set()) continue;
    for (const Json& module : scheme[key].items(kMaxWidth)) modules.push_back(module.text());
  }
  return modules;
}

Quantization read_bitsandbytes(const Json& scheme, const Json& version) {
  if (!is_on(scheme["load_in_4bit"])) reject_scheme(is_on(scheme["load_in_8bit"]) ? scheme["load_in_8bit"] : scheme);
  if (const Json type = scheme["bnb_4bit_quant_type"]; !type.is_set() || type.text() != "nf4") {
    reject_scheme(type.is_set() ? type : scheme);
  }
  // bitsandbytes takes only linear modules, which experts were until transformers 5.
  return {.codes = Codes::kNf4,
          .of_experts = !version.is_set() || std::strtol(version.text().c_str(), nullptr, 10) < 5};
}

Quantization read_fp8(const Json& scheme) {
  if (scheme["fmt"].is_set() && scheme["fmt"].text() != "e4m3") reject_scheme(scheme["fmt"]);
  const Json block = scheme["weight_block_size"];
  if (!block.exists()) return {.codes = Codes::kFp8, .block_rows = 128, .block_cols = 128};
  if (!block.is_set()) return {.codes = Codes::kFp8};
  const std::vector<Json> sides = block.items(2);
  constexpr int kGroup = Encoding{.codes = Codes::kFp8}.group();
  if (sides.size() != 2 || sides[1].integer(1, kMaxWidth) % kGroup != 0) {
    block.reject(fmt::format("it must be rows and a multiple of {} columns; use the model's bf16 release", kGroup));
  }
  return {
      .codes = Codes::kFp8, .block_rows = sides[0].integer(1, kMaxWidth), .block_cols = sides[1].integer(1, kMaxWidth)};
}

}  // namespace

Codes Quantization::codes_of(const std::string& tensor, const TensorNames& names) const {
  const bool expert = tensor.find(".experts.") != std::string::npos;
  if (!(expert ? of_experts : of_dense) || (expert && codes == Codes::kNf4 && names.experts.saved_fused)) {
    return Codes::kPlain;
  }
  for (const std::string& spelling : names.spellings_of(tensor)) {
    const std::string path = "." + spelling;
    const auto holds_it = [&](const std::string& module) {
      if (module.find('*') == std::string::npos) return path.find("." + module + ".") != std::string::npos;
      return fnmatch(("*." + module + ".*").c_str(), path.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(skipped, holds_it)) return Codes::kPlain;
  }
  return codes;
}

Quantization read_quantization(const Json& config) {
  const Json scheme = (config[kQuantizationKey].is_set() ? config : text_config(config))[kQuantizationKey];
  if (!scheme.is_set()) return {};
  const Json named = scheme["quant_method"];
  const std::string method = named.is_set() ? named.text() : "bitsandbytes";  // Its first configs named none.
  Quantization quantization;
  if (method == "bitsandbytes") {
    quantization = read_bitsandbytes(scheme, config["transformers_version"]);
  } else if (method == "fp8") {
    quantization = read_fp8(scheme);
  } else if (method == "mxfp4") {
    quantization = {.codes = Codes::kMxfp4, .of_dense = false};
  } else {
    reject_scheme(named);
  }
  quantization.skipped = skipped_modules(scheme);
  return quantization;
}

}  // namespace spillway
