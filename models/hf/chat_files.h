#pragma once

// What training on chats changes in a model's files.

#include <span>

#include "models/hf/model_files.h"

namespace spillway {

// Those of its generation config.
std::vector<int32_t> stop_tokens(const ModelFiles& files);

// Makes generation stop at these tokens too.
void add_stop_tokens(ModelFiles& files, std::span<const int32_t> tokens);

// Makes it the only template, wherever a loader may look for one.
void set_chat_template(ModelFiles& files, std::string_view text);

}  // namespace spillway
