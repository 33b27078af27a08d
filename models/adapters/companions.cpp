#include "models/adapters/companions.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "models/adapters/peft_names.h"
#include "models/hf/added_tokens.h"
#include "models/hf/chat_files.h"
#include "models/hf/config.h"
#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

bool changes_with_chats(const std::string& name) { return name == kGenerationFile || name == kChatTemplateFile; }

// `name` starts from the model's folder.
bool belongs_to_tokenizer(const fs::path& name) {
  const std::string entry = *name.begin();
  return is_companion(entry) && entry != kGenerationFile && !configures_processor(entry) && !states_terms(entry);
}

// Empty for a list of named ones.
std::optional<std::string> template_of(const ModelFiles& files) {
  if (files.has(kChatTemplateFile)) return std::string(files.text(kChatTemplateFile));
  const Json text = files.json(kTokenizerConfigFile)["chat_template"];
  if (!text.is_set()) return std::nullopt;
  return text.value().is_string() ? text.text() : "";
}

void replace_tokenizer(const fs::path& adapter, ModelFiles& files) {
  for (const std::string& name : files.names()) {
    if (belongs_to_tokenizer(name)) files.erase(name);
  }
  const auto take = [&](const fs::path& name) { files.set(name, read_text(adapter / name, kGiB)); };
  for (const fs::directory_entry& entry : fs::directory_iterator(adapter)) {
    const fs::path name = entry.path().filename();
    if (!belongs_to_tokenizer(name)) continue;
    if (!entry.is_directory()) {
      take(name);
      continue;
    }
    for (const fs::directory_entry& inner : fs::directory_iterator(entry)) take(name / inner.path().filename());
  }
}

}  // namespace

ModelFiles companions_for(ModelFiles files, const Lora& lora) {
  for (const std::string& name : files.names()) {
    if (name == kConfigFile || (lora.tokens.empty() && !changes_with_chats(name))) files.erase(name);
  }
  return files;
}

std::vector<fs::path> companions_in(const fs::path& adapter) {
  if (!fs::exists(adapter / kAdapterConfigFile)) return {};
  // Otherwise a tokenizer is the user's own.
  const bool has_tokens = Json::read(adapter / kAdapterConfigFile)["trainable_token_indices"].is_set();
  std::vector<fs::path> entries(fs::directory_iterator(adapter), {});
  std::erase_if(entries, [&](const fs::path& entry) {
    const std::string name = entry.filename();
    return !(has_tokens ? is_companion(name) && !states_terms(name) : changes_with_chats(name));
  });
  return entries;
}

void add_stop_tokens_of(const fs::path& adapter, ModelFiles& files) {
  if (fs::exists(adapter / kGenerationFile)) add_stop_tokens(files, stop_tokens(Json::read(adapter / kGenerationFile)));
}

ModelFiles with_tokenizer_of(const fs::path& adapter, ModelFiles files) {
  const ModelFiles base = files;
  if (fs::exists(adapter / "tokenizer.json") && fs::exists(adapter / kTokenizerConfigFile)) {
    replace_tokenizer(adapter, files);
    const int64_t rows = read_model_config(files.config()).vocabulary;
    if (vocabulary_for(added_token_ids(files), rows) > rows) {
      refuse("the tokenizer in {} has tokens that the model has no rows for; put it into the folder of --model",
             adapter.string());
    }
    if (const std::string kept = template_of(base).value_or(""); !kept.empty() && !template_of(files))
      set_chat_template(files, kept);
  } else if (fs::exists(adapter / kChatTemplateFile)) {
    const std::string text = read_text(adapter / kChatTemplateFile, kMaxJsonBytes);
    if (!base.has(kChatTemplateFile) || text != base.text(kChatTemplateFile)) set_chat_template(files, text);
  }
  return files;
}

}  // namespace spillway
