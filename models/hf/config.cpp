#include "models/hf/config.h"

#include <nlohmann/json.hpp>

#include "models/families/families.h"
#include "models/hf/added_tokens.h"
#include "models/hf/config_values.h"
#include "models/hf/quantization.h"
#include "models/hf/shards.h"

namespace spillway {
namespace {

// Older releases of a family carry code for the class that transformers has since taken in, and that is harmless.
void refuse_own_architecture(const Json& config, std::string_view native) {
  const Json code = config["auto_map"];
  if (!code.is_set()) return;
  const std::vector<Json> named =
      config["architectures"].is_set() ? config["architectures"].items(kMaxCount) : std::vector<Json>();
  for (const std::string& loader : code.keys()) {
    if (!loader.starts_with("AutoModel") || !code[loader].is_set()) continue;
    const std::string path = code[loader].text();
    const std::string name = path.substr(path.rfind('.') + 1);
    const bool native_body = name.ends_with("Model") && native.starts_with(name.substr(0, name.size() - 5));
    if (name == native || native_body || (!named.empty() && named.front().text() == native)) continue;
    code[loader].reject(
        fmt::format("that class exists only in the folder's code, which is never run. If it computes just "
                    "what {} does, remove auto_map",
                    native));
  }
}

const char* torch_name_of(DType type) {
  if (type == DType::kBf16) return "bfloat16";
  return type == DType::kFp16 ? "float16" : "float32";
}

}  // namespace

ModelConfig read_model_config(const Json& config) {
  ModelConfig model = families::read(config);
  read_quantization(config);
  refuse_own_architecture(config, model.architecture);
  return model;
}

ModelConfig read_model_config(const std::filesystem::path& folder) {
  const ModelFiles files(folder);
  const int64_t stored = read_model_config(files.config()).vocabulary;
  return read_model_config(with_vocabulary(files, stored, vocabulary_for(added_token_ids(files), stored)).config());
}

Json text_config(const Json& config) { return config["text_config"].is_set() ? config["text_config"] : config; }

DType configured_dtype(const Json& config) {
  const Json name = config[config["dtype"].is_set() ? "dtype" : "torch_dtype"];
  if (!name.is_set() && config["text_config"].is_set()) return configured_dtype(config["text_config"]);
  // gpt-oss names none, and its releases are bf16 where they are not mxfp4.
  if (!name.is_set()) return config[kQuantizationKey].is_set() ? DType::kBf16 : DType::kFp32;
  for (const DType type : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    if (name.text() == torch_name_of(type)) return type;
  }
  name.reject("it must be float32, bfloat16 or float16");
}

std::string exported_config(const Json& source, DType type) {
  // Not read_model_config, so that a checkpoint can be exported even if this release would not train its model.
  const ModelConfig model = families::read(source);
  nlohmann::json config = source.value();
  config["dtype"] = config["torch_dtype"] = torch_name_of(type);
  config.erase(kQuantizationKey);
  for (const char* part : {"text_config", "vision_config", "audio_config"}) {
    if (!source[part].is_set()) continue;
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (source[part][key].is_set()) config[part][key] = torch_name_of(type);
    }
    config[part].erase(kQuantizationKey);
  }
  config["architectures"] = nlohmann::json::array({model.architecture});
  if (model.respell) model.respell(config);
  // These point to the source: its place, its files, and code that is neither run nor copied.
  for (const char* key : {"_name_or_path", kWeightsFileKey, "auto_map"}) config.erase(key);
  return config.dump(2) + "\n";
}

}  // namespace spillway
