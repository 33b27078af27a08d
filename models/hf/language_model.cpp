#include "models/hf/language_model.h"

#include <nlohmann/json.hpp>

#include "models/hf/config.h"
#include "models/hf/quantization.h"

namespace spillway {

ModelFiles language_model_of(ModelFiles files) {
  const Json outer = files.config();
  if (!outer["text_config"].is_set()) return files;
  nlohmann::json config = outer["text_config"].value();
  if (!outer["text_config"]["model_type"].is_set()) {
    const std::string wrapper = outer["model_type"].text();
    config["model_type"] = wrapper == "mistral3" ? "mistral" : wrapper + "_text";
  }
  config["tie_word_embeddings"] = read_model_config(outer).names.tied;
  // Not the padding token, since the language model's own decides which row is not trained.
  for (const char* key : {"bos_token_id", "eos_token_id", "dtype", "torch_dtype", kQuantizationKey}) {
    if (outer[key].is_set()) config[key] = outer[key].value();
  }
  files.set(kConfigFile, config.dump(2) + "\n");
  for (const std::string& name : files.names()) {
    if (configures_processor(name)) files.erase(name);
  }
  return files;
}

}  // namespace spillway
