#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "models/adapters/lora.h"
#include "models/hf/model_files.h"

namespace spillway {

constexpr const char* kAdapterConfigFile = "adapter_config.json";

// The model that an adapter was trained on.
struct AdapterBase {
  std::string name;      // A hub name or an absolute path. Empty for random weights.
  std::string revision;  // The commit of a hub model.
};

// Refuses what export_adapter would refuse, and writes nothing.
void check_adapter_export(const ModelFiles& files, const std::filesystem::path& out, const Lora& lora);

// Writes the adapters among `tensors` as a folder that PEFT loads, in fp32 and one tensor at a time. If rows of tokens
// were trained, the tokenizer goes with them, since PEFT sizes the base's embedding by it. Each file is replaced whole
// or not at all, and other files in the folder are kept.
void export_adapter(const ModelFiles& files, const std::filesystem::path& out, const std::vector<TensorInfo>& tensors,
                    const TensorSource& values, const Lora& lora, const AdapterBase& base);

}  // namespace spillway
