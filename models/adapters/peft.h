#pragma once

// Writing an adapter as a folder that PEFT loads.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "models/adapters/lora.h"
#include "models/adapters/peft_names.h"
#include "models/hf/model_files.h"
#include "models/model_config.h"

namespace spillway {

// The model that an adapter was trained on.
struct AdapterBase {
  std::string name;       // A hub name or an absolute path. Empty for random weights.
  std::string revision;   // The commit of a hub model.
  std::string tensors;    // Their fingerprint.
  std::string codes;      // As --base-dtype gave them.
  std::string precision;  // Of the run. Decoded weights are rounded to it.
};

// The little that PEFT's folder repeats of the frozen base: the rows of the trained tokens, under the name of their
// changes, and the bias of a tied head that is trained whole.
using BaseExcerpt = std::map<std::string, std::vector<float>>;
BaseExcerpt base_excerpt(const std::vector<TensorInfo>& tensors, const TensorSource& base, const Lora& lora,
                         const TensorNames& names);

struct TrainedAdapter {
  const ModelConfig& model;
  const Lora& lora;
  const std::vector<TensorInfo>& tensors;  // The base's may be among them.
  const TensorSource& values;
  const AdapterBase& base;
  const BaseExcerpt& excerpt;
};

// Refuses what export_adapter would refuse, and writes nothing.
void check_adapter_export(const ModelFiles& files, const std::filesystem::path& out, const Lora& lora);

// In fp32, and one tensor at a time. If rows of tokens were trained, the tokenizer goes with them, since PEFT sizes the
// base's embedding by it. Each file is replaced whole or not at all, and other files in the folder are kept.
void export_adapter(const ModelFiles& files, const std::filesystem::path& out, const TrainedAdapter& adapter);

}  // namespace spillway
