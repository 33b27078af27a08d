#pragma once

#include <memory>
#include <vector>

#include "models/adapters/lora.h"
#include "models/model_config.h"

namespace spillway {

// The adapter's own tensors from the first source, and all others from the second. Both must outlive it.
std::unique_ptr<TensorSource> over_base(const TensorSource& adapter, const TensorSource& base, const Lora& lora);

// The base's tensors with their adapters added in, a piece at a time. `trained` must outlive it.
std::unique_ptr<TensorSource> with_adapters_merged(const TensorSource& trained, const std::vector<TensorInfo>& tensors,
                                                   const Lora& lora, const ModelConfig& model);

}  // namespace spillway
