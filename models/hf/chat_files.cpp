#include "models/hf/chat_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/hf/config.h"
#include "models/hf/config_values.h"

namespace spillway {
namespace {

std::string text_of(const nlohmann::json& value) {
  return value.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::vector<int64_t> ids_of(const Json& one_or_list) {
  std::vector<int64_t> ids;
  if (!one_or_list.is_set()) return ids;
  for (const Json& id : one_or_list.value().is_array() ? one_or_list.items(kMaxWidth) : std::vector{one_or_list}) {
    ids.push_back(id.integer(-kMaxWidth, kMaxWidth));
  }
  return ids;
}

}  // namespace

std::vector<int32_t> stop_tokens(const Json& generation_config) {
  const std::vector<int64_t> ids = ids_of(generation_config["eos_token_id"]);
  return {ids.begin(), ids.end()};
}

void add_stop_tokens(ModelFiles& files, std::span<const int32_t> tokens) {
  if (tokens.empty()) return;
  const Json config = files.config();
  const Json given = files.json(kGenerationFile);
  const auto configured = [&](const char* key) { return (config[key].is_set() ? config : text_config(config))[key]; };
  // transformers goes by the model's config only while there is no generation config.
  const auto deciding = [&](const char* key) { return files.has(kGenerationFile) ? given[key] : configured(key); };
  const std::vector<int64_t> before = ids_of(deciding("eos_token_id"));
  std::vector<int64_t> stops = before.empty() ? ids_of(configured("eos_token_id")) : before;
  for (const int32_t token : tokens) {
    if (std::ranges::count(stops, token) == 0) stops.push_back(token);
  }
  if (stops == before) return;

  nlohmann::json generation = given.value();
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (const Json id = deciding(key); id.is_set()) generation[key] = id.value();
  }
  generation["eos_token_id"] = stops;
  generation.erase("_from_model_config");  // With it, transformers 4 may make the file anew from config.json.
  files.set(kGenerationFile, text_of(generation));
}

void set_chat_template(ModelFiles& files, std::string_view text) {
  text = without_byte_order_mark(text);
  files.set(kChatTemplateFile, std::string(text));
  files.erase("chat_template.json");
  files.erase("additional_chat_templates");
  const Json given = files.json(kTokenizerConfigFile);
  if (!given["chat_template"].exists()) return;
  nlohmann::json config = given.value();
  config["chat_template"] = text;
  files.set(kTokenizerConfigFile, text_of(config));
}

}  // namespace spillway
