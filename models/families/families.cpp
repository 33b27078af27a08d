#include "models/families/families.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/families/wrappers.h"

namespace spillway::families {
namespace {

struct Family {
  std::string_view type;
  Decoder (*decoder)(const Json&) = nullptr;
  ModelConfig (*other)(const Json&) = nullptr;
};

constexpr Family kFamilies[] = {
    {"llama", llama},
    {"mistral", mistral},
    {"qwen2", qwen2},
    {"qwen3", qwen3},
    {"mixtral", mixtral},
    {"qwen3_moe", qwen3_moe},
    {"qwen3_5_text", qwen3_5},
    {"qwen3_5_moe_text", qwen3_5_moe},
    {"gemma3_text", gemma3},
    {"gemma4_text", gemma4},
    {"gemma4_unified_text", gemma4_unified},
    {"gpt_oss", gpt_oss},
    {"ministral3", ministral3},
    {"phi3", phi3},
    {"olmo3", olmo3},
    {"smollm3", smollm3},
    {"granite", granite},
    {"granitemoehybrid", granite4},
    {"gpt2", nullptr, gpt2},
    {"bert", nullptr, bert},
};

const Family* family_of(std::string_view type, const Json& config) {
  const auto* family = std::ranges::find(kFamilies, type, &Family::type);
  if (family == std::end(kFamilies)) return nullptr;
  if (const Json by_layer = config["per_layer_config"]; !type.starts_with("gemma4") && !by_layer.keys().empty())
    by_layer.reject("all layers must have the same settings");
  return family;
}

ModelConfig read_wrapped(const Wrapper& wrapper, const Json& config) {
  const Json text = config["text_config"];
  if (!text.is_set()) text.reject("it must describe the language model");
  const Json type = text["model_type"];
  const Family* family = family_of(wrapper.takes_any_decoder && type.is_set() ? type.text() : wrapper.text_type, text);
  if (family == nullptr || family->decoder == nullptr) type.reject("this language model cannot be trained");
  if (const Json types = text["layer_types"]; family->decoder == mistral && types.is_set())
    types.reject("transformers ignores it in a Mistral that sees, and gives every layer the window; remove it");
  return wrap(family->decoder(text), wrapper, config).model();
}

}  // namespace

ModelConfig read(const Json& config) {
  const Json type = config["model_type"];
  const std::string name = type.is_set() ? type.text() : "";
  if (const Family* family = family_of(name, config))
    return family->decoder != nullptr ? family->decoder(config).model() : family->other(config);
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) known.push_back(family.type);
  for (const Wrapper& wrapper : kWrappers) {
    if (wrapper.type == name) return read_wrapped(wrapper, config);
    known.push_back(wrapper.type);
  }
  type.reject(fmt::format("{}use a model of one of these types: {}",
                          config["auto_map"].is_set() ? "the code in auto_map is never run, so " : "",
                          fmt::join(known, ", ")));
}

}  // namespace spillway::families
