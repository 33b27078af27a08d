#include "models/families/families.h"

#include <fmt/format.h>

namespace spillway::families {
namespace {

template <Decoder (*Read)(const Json&)>
ModelConfig decoder(const Json& config) {
  return Read(config).model();
}

constexpr std::pair<std::string_view, ModelConfig (*)(const Json&)> kFamilies[] = {
    {"llama", decoder<llama>},
    {"mistral", decoder<mistral>},
    {"qwen2", decoder<qwen2>},
    {"qwen3", decoder<qwen3>},
    {"mixtral", decoder<mixtral>},
    {"qwen3_moe", decoder<qwen3_moe>},
    {"gpt2", gpt2},
    {"bert", bert},
};

}  // namespace

ModelConfig read(const Json& config) {
  const Json type = config["model_type"];
  std::vector<std::string_view> known;
  for (const auto& [name, read_family] : kFamilies) {
    if (type.is_set() && type.text() == name) return read_family(config);
    known.push_back(name);
  }
  type.reject(fmt::format("{}use a model of one of these types: {}",
                          config["auto_map"].is_set() ? "the code in auto_map is never run, so " : "",
                          fmt::join(known, ", ")));
}

}  // namespace spillway::families
