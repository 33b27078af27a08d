#pragma once

// What training on chats changes in a model's files.

#include <span>

#include "models/hf/model_files.h"

namespace spillway {

constexpr const char* kGenerationFile = "generation_config.json";
constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
constexpr const char* kChatTemplateFile = "chat_template.jinja";

std::vector<int32_t> stop_tokens(const Json& generation_config);

// Makes generation stop at these tokens too.
void add_stop_tokens(ModelFiles& files, std::span<const int32_t> tokens);

// Makes it the only template, wherever a loader may look for one.
void set_chat_template(ModelFiles& files, std::string_view text);

}  // namespace spillway
