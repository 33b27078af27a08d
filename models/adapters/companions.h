#pragma once

// The files beside an adapter's weights, which say how to talk to the model that it makes of its base.

#include <filesystem>
#include <string>
#include <vector>

#include "models/adapters/lora.h"
#include "models/hf/model_files.h"

namespace spillway {

// Those of a model's files that go with its adapter: the chat template and the generation config, which training on
// chats may have changed, and all the others if rows of tokens were trained.
ModelFiles companions_for(ModelFiles files, const Lora& lora);

// The entries of an adapter's folder that came with that adapter, and would mislead the loader of another.
std::vector<std::filesystem::path> companions_in(const std::filesystem::path& adapter);

// Makes generation stop where it does for the adapter too.
void add_stop_tokens_of(const std::filesystem::path& adapter, ModelFiles& files);

// The base's files, but with the tokenizer or the chat template that the adapter was saved with, if any.
ModelFiles with_tokenizer_of(const std::filesystem::path& adapter, ModelFiles files);

}  // namespace spillway
