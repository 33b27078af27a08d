#pragma once

// A tied head with weights of its own, which start as the embedding's.

#include <map>
#include <memory>
#include <string>

#include "models/hf/model_files.h"
#include "models/hf/tensor_names.h"

namespace spillway {

ModelFiles with_untied_head(ModelFiles files);

// Each tensor that the head gains, and the stored one that it starts from.
std::map<std::string, std::string> copies_for_head(const TensorNames& names);

std::shared_ptr<const TensorSource> with_copies(std::shared_ptr<const TensorSource> stored,
                                                std::map<std::string, std::string> copies);

}  // namespace spillway
