#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/base/tensor_source.h"

namespace spillway {

constexpr const char* kAdapterConfigFile = "adapter_config.json";

// Writes the adapters among `tensors` as a folder that PEFT loads, in fp32 and one tensor at a time. Each of its two
// files is replaced whole or not at all, and other files in the folder are kept.
void export_adapter(const std::filesystem::path& out, const std::vector<TensorInfo>& tensors,
                    const TensorSource& values, double alpha, const std::string& base_model);

}  // namespace spillway
