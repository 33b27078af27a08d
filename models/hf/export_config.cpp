#include "models/hf/export_config.h"

#include <nlohmann/json.hpp>

#include "models/hf/classic_config.h"
#include "models/hf/config.h"
#include "models/hf/export.h"
#include "models/hf/family.h"
#include "models/hf/rope.h"

namespace spillway {
namespace {

const char* torch_name_of(DType type) {
  if (type == DType::kBf16) return "bfloat16";
  return type == DType::kFp16 ? "float16" : "float32";
}

// transformers 5 reads the older spelling too, while 4 would silently ignore rope_parameters. Writing only the older
// one leaves no two copies to disagree after an edit.
void respell_rope(const Json& source, int64_t max_positions, nlohmann::json& config) {
  const Rope rope = read_rope(source, max_positions);
  config.erase("rope_parameters");
  config["rope_theta"] = rope.theta;
  config["rope_scaling"] = nullptr;
  if (rope.type == RopeType::kDefault) return;

  nlohmann::json scaling = rope_settings_of(source).value();
  if (scaling["rope_type"].is_null()) scaling["rope_type"] = scaling["type"];
  // Given both, version 4 goes by this key and version 5 by the other.
  scaling.erase("type");
  scaling.erase("rope_theta");
  scaling.erase("partial_rotary_factor");
  scaling["factor"] = rope.factor;
  if (rope.type != RopeType::kLinear) scaling["original_max_position_embeddings"] = rope.original_positions;
  config["rope_scaling"] = scaling;
}

void respell_decoder(const Json& source, const DecoderConfig& decoder, nlohmann::json& config) {
  // Some families and versions take a null here for a size.
  if (config.contains("head_dim")) config["head_dim"] = decoder.head_size;
  respell_rope(source, decoder.max_positions, config);
  // Version 4 knows one name in each family for the number of experts, and version 5 both.
  if (const Experts experts = decoder_family_of(source).experts; experts != Experts::kNone) {
    config.erase(experts == Experts::kQwen ? "num_local_experts" : "num_experts");
    config[experts == Experts::kQwen ? "num_experts" : "num_local_experts"] = decoder.experts.count;
  }
}

}  // namespace

DType configured_dtype(const std::filesystem::path& folder) {
  const Json config = read_config_file(folder);
  const Json name = config[config["dtype"].is_set() ? "dtype" : "torch_dtype"];
  if (!name.is_set()) return DType::kFp32;
  for (const DType type : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    if (name.text() == torch_name_of(type)) return type;
  }
  name.reject("it must be float32, bfloat16 or float16");
}

std::string exported_config(const std::filesystem::path& source_folder, DType type) {
  const ModelConfig model = read_model_config(source_folder);
  const Json source = read_config_file(source_folder);
  nlohmann::json config = source.value();
  config["dtype"] = config["torch_dtype"] = torch_name_of(type);
  config["architectures"] = nlohmann::json::array({model.architecture});
  if (!is_classic(source)) respell_decoder(source, read_decoder_config(source_folder), config);
  // These point to the source: its place, and code that is neither run nor copied.
  config.erase("_name_or_path");
  config.erase("auto_map");
  return config.dump(2) + "\n";
}

std::string exported_index(const std::map<std::string, std::string>& files, int64_t elements, DType type) {
  const nlohmann::json metadata = {{"total_parameters", elements}, {"total_size", elements * size_of(type)}};
  return nlohmann::json{{"metadata", metadata}, {"weight_map", files}}.dump(2) + "\n";
}

}  // namespace spillway
