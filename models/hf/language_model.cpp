#include "models/hf/language_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/families/wrappers.h"
#include "models/hf/config.h"
#include "models/hf/quantization.h"

namespace spillway {

ModelFiles language_model_of(ModelFiles files) {
  const Json outer = files.config();
  const auto* wrapper = std::ranges::find(families::kWrappers, outer["model_type"].text(), &families::Wrapper::type);
  if (wrapper == std::end(families::kWrappers)) return files;
  nlohmann::json config = outer["text_config"].value();
  if (!wrapper->takes_any_decoder || !outer["text_config"]["model_type"].is_set()) {
    config["model_type"] = wrapper->text_type;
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
