#include "models/adapters/peft.h"

#include <nlohmann/json.hpp>

#include "models/adapters/targets.h"
#include "models/hf/destination.h"
#include "models/hf/rounding.h"
#include "runtime/base/error.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPartial = ".adapter.spillway-partial";

std::string peft_name(const std::string& tensor) {
  const std::optional<std::string> table = table_changed_by(tensor);
  return "base_model.model." + (table ? *table + ".token_adapter.trainable_tokens_delta" : tensor);
}

// In spite of their name, PEFT puts its deltas in the place of the base's rows.
std::vector<float> peft_values(const TensorInfo& tensor, const TensorSource& values, const Lora& lora) {
  std::vector<float> elements(element_count(tensor.shape));
  values.read(tensor.name, 0, elements);
  if (const std::optional<std::string> table = table_changed_by(tensor.name)) {
    const int64_t cols = tensor.shape[1];
    std::vector<float> base(cols);
    for (int64_t row = 0; row < std::ssize(lora.tokens); ++row) {
      values.read(*table + ".weight", lora.tokens[row] * cols, base);
      for (int64_t col = 0; col < cols; ++col) elements[row * cols + col] += base[col];
    }
  }
  require_finite_in(DType::kFp32, tensor.name, elements);
  return elements;
}

std::string config_text(const std::vector<TensorInfo>& tensors, const Lora& lora, const AdapterBase& base) {
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", nullptr},
                           {"lora_alpha", lora.alpha},
                           {"lora_dropout", 0.0},
                           {"bias", "none"},
                           {"inference_mode", true},
                           {"target_modules", nlohmann::json::array()}};
  for (const AdapterPair& pair : adapter_pairs(tensors)) config["target_modules"].push_back(pair.projection);
  if (!base.name.empty()) config["base_model_name_or_path"] = base.name;
  if (!base.revision.empty()) config["revision"] = base.revision;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.name.ends_with(kLoraA)) config["r"] = tensor.shape[0];
    if (const std::optional<std::string> table = table_changed_by(tensor.name)) {
      config["trainable_token_indices"][table->substr(table->rfind('.') + 1)] = lora.tokens;
    }
  }
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

ModelFiles companions_for(ModelFiles files, const Lora& lora) {
  for (const std::string& name : files.names()) {
    if (lora.tokens.empty() || name == kConfigFile) files.erase(name);
  }
  return files;
}

}  // namespace

void check_adapter_export(const ModelFiles& files, const fs::path& out, const Lora& lora) {
  check_adapter_destination(out);
  std::error_code error;
  if (fs::exists(out / kAdapterConfigFile, error)) return check_apart(files.location(), out);
  for (const std::string& name : companions_for(files, lora).names()) {
    if (!fs::exists(out / name, error) ||
        without_byte_order_mark(read_text(out / name, kGiB)) == without_byte_order_mark(files.text(name)))
      continue;
    refuse("the adapter would replace {}; give it a folder of its own", (out / name).string());
  }
}

void export_adapter(const ModelFiles& files, const fs::path& out, const std::vector<TensorInfo>& tensors,
                    const TensorSource& values, const Lora& lora, const AdapterBase& base) try {
  check_adapter_export(files, out, lora);
  const fs::path partial = out / kPartial;
  fs::remove_all(partial);
  fs::create_directories(partial);
  const std::string weights = "adapter_model.safetensors";
  std::vector<StoredTensor> stored;
  for (const TensorInfo& tensor : tensors) {
    if (is_adapter(tensor.name)) stored.push_back({peft_name(tensor.name), stored_name_of(DType::kFp32), tensor.shape});
  }
  SafetensorsWriter writer(partial / weights, stored, {{"format", "pt"}});
  for (const TensorInfo& tensor : tensors) {
    if (is_adapter(tensor.name)) writer.write(peft_name(tensor.name), 0, peft_values(tensor, values, lora));
  }
  writer.finish();
  const ModelFiles companions = companions_for(files, lora);
  companions.write_to(partial);
  write_text(partial / kAdapterConfigFile, config_text(tensors, lora, base));

  // A tokenizer that came with an earlier adapter would make PEFT resize the base.
  if (fs::exists(out / kAdapterConfigFile) &&
      Json::read(out / kAdapterConfigFile)["trainable_token_indices"].is_set()) {
    for (const fs::path& entry : std::vector<fs::path>(fs::directory_iterator(out), {})) {
      if (is_companion(entry.filename()) && !states_terms(entry.filename())) fs::remove_all(entry);
    }
  }

  // Renaming replaces a link, and never writes to the file behind it. The config comes last, since it makes the folder
  // an adapter.
  std::vector<std::string> names = companions.names();
  names.insert(names.end(), {weights, kAdapterConfigFile});
  for (const std::string& name : names) {
    if (const fs::path inner = (out / name).parent_path(); fs::path(name).has_parent_path()) {
      if (fs::is_symlink(inner)) fs::remove(inner);
      fs::create_directory(inner);
    }
    fs::rename(partial / name, out / name);
  }
  fs::remove_all(partial);
  File::open_folder(out).sync();
} catch (const fs::filesystem_error& error) {
  fail("cannot write the adapter to {}: {}", out.string(), error.code().message());
}

}  // namespace spillway
