#include "models/adapters/peft.h"

#include <nlohmann/json.hpp>

#include "models/adapters/lora.h"
#include "runtime/base/error.h"
#include "runtime/io/replace.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {

void export_adapter(const std::filesystem::path& out, const std::vector<TensorInfo>& tensors,
                    const TensorSource& values, double alpha, const std::string& base_model) try {
  const std::string prefix = "base_model.model.";
  std::vector<StoredTensor> stored;
  int64_t rank = 0;
  for (const TensorInfo& tensor : tensors) {
    if (is_adapter(tensor.name)) stored.push_back({prefix + tensor.name, stored_name_of(DType::kFp32), tensor.shape});
    if (tensor.name.ends_with(kLoraA)) rank = tensor.shape[0];
  }
  const nlohmann::json config = {
      {"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"base_model_name_or_path", base_model},
      {"r", rank},           {"lora_alpha", alpha},      {"lora_dropout", 0.0},
      {"bias", "none"},      {"inference_mode", true},   {"target_modules", adapted_projections(tensors)}};

  std::filesystem::create_directories(out);
  const std::filesystem::path partial = out / ".adapter_model.partial";
  std::filesystem::remove(partial);
  SafetensorsWriter writer(partial, stored, {{"format", "pt"}});
  for (const StoredTensor& tensor : stored) {
    std::vector<float> elements(element_count(tensor.shape));
    values.read(tensor.name.substr(prefix.size()), 0, elements);
    writer.write(tensor.name, 0, elements);
  }
  writer.finish();
  std::filesystem::rename(partial, out / "adapter_model.safetensors");
  replace_file(out / kAdapterConfigFile, config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
} catch (const std::filesystem::filesystem_error& error) {
  fail("cannot write the adapter to {}: {}", out.string(), error.code().message());
}

}  // namespace spillway
