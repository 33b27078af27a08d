#pragma once

#include <filesystem>
#include <string>

#include "runtime/base/error.h"

namespace spillway {

// "name" or "owner/name". Anything else is a path, and is not sent to the hub.
bool is_hub_name(const std::string& name);

struct ResolvedModel {
  std::filesystem::path folder;
  std::string commit;  // Empty unless the model came from the hub.
};

// A folder is returned as it is. A hub name is downloaded into Hugging Face's cache, at `revision` (a branch, a tag or
// a commit; main if empty): the configs, the tokenizer, the chat template, the licence, notice and use policy and, if
// `with_weights`, the safetensors. Code and pickles are never fetched.
ResolvedModel resolve_model(const std::string& folder_or_hub_name, const std::string& revision, bool with_weights,
                            const Notify& notify);

}  // namespace spillway
