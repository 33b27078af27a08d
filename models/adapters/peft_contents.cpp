#include "models/adapters/peft_contents.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "models/hf/rounding.h"

namespace spillway {
namespace {

// PEFT takes the keys of its patterns as regular expressions.
std::string as_pattern(const std::string& name) {
  std::string pattern;
  for (const char letter : name) pattern += letter == '.' ? std::string("\\.") : std::string(1, letter);
  return pattern;
}

// By their whole names, so that PEFT adapts nothing else, such as a vision tower.
void describe_targets(nlohmann::json& config, const TrainedAdapter& adapter) {
  const Lora& lora = adapter.lora;
  config["target_modules"] = nlohmann::json::array();
  for (const AdapterPair& pair : adapter_pairs(adapter.tensors)) {
    if (pair.expert > 0) continue;
    const ProjectionKind kind = kind_of(pair.projection);
    const std::string name = loaded_name(pair.projection) + (kind == ProjectionKind::kRouter ? ".weight" : "");
    config[kind < ProjectionKind::kRouter ? "target_modules" : "target_parameters"].push_back(name);
    const double alpha = lora.adapter_of(pair.projection).value().alpha;
    if (pair.rank != lora.rank) config["rank_pattern"][as_pattern(name)] = pair.rank;
    if (alpha != lora.alpha) config["alpha_pattern"][as_pattern(name)] = alpha;
  }
}

}  // namespace

PeftContents::PeftContents(const TrainedAdapter& adapter) : adapter_(adapter) {
  std::map<std::string, std::vector<AdapterPair>> experts;
  for (const AdapterPair& pair : adapter_pairs(adapter.tensors)) {
    if (pair.expert >= 0) experts[pair.projection].push_back(pair);
  }
  for (const TensorInfo& tensor : adapter.tensors) {
    if (const std::optional<std::string> table = table_changed_by(tensor.name)) {
      add_token_rows(*table, tensor);
    } else if (adapter.lora.owns(tensor.name) && kind_of(tensor.name) != ProjectionKind::kExperts) {
      add_copy(tensor.name, tensor);
    }
  }
  for (const auto& [projection, pairs] : experts) {
    const std::string module = module_of(projection);
    const bool inner = projection.ends_with(kExpertsGateUp) && experts.contains(module + ".down_proj");
    add_experts(inner ? module + kPeftInner : module, pairs);
  }
  if (trains_tied_tables()) add_tied_head();
}

bool PeftContents::trains_tied_tables() const {
  return adapter_.model.names.tied && adapter_.lora.owns(adapter_.model.names.embedding + ".weight");
}

std::vector<float> PeftContents::values_of(const std::string& tensor, int64_t first, int64_t count) const {
  std::vector<float> values(count);
  adapter_.values.read(tensor, first, values);
  require_finite_in(DType::kFp32, tensor, values);
  return values;
}

void PeftContents::add(const std::string& name, Shape shape, decltype(Entry::write) write) {
  entries_.push_back(
      {{kPeftPrefix + loaded_name(name), stored_name_of(DType::kFp32), std::move(shape)}, std::move(write)});
}

void PeftContents::add_copy(const std::string& name, const TensorInfo& tensor) {
  add(name, tensor.shape, [this, tensor](SafetensorsWriter& writer, const std::string& as) {
    constexpr int64_t kPiece = 2 * kMiB;
    const int64_t count = element_count(tensor.shape);
    for (int64_t first = 0; first < count; first += kPiece)
      writer.write(as, first, values_of(tensor.name, first, std::min(kPiece, count - first)));
  });
}

// The A's lie one below the other. The B's are interleaved, with the expert as the fastest index.
void PeftContents::add_experts(const std::string& stem, const std::vector<AdapterPair>& experts) {
  const int64_t count = std::ssize(experts);
  const AdapterPair& each = experts.front();
  add(stem + kLoraA, {count * each.rank, each.inputs},
      [this, experts](SafetensorsWriter& writer, const std::string& as) {
        for (const AdapterPair& pair : experts) {
          const int64_t elements = pair.rank * pair.inputs;
          writer.write(as, pair.expert * elements, values_of(pair.stem + kLoraA, 0, elements));
        }
      });
  add(stem + kLoraB, {each.outputs, each.rank * count},
      [this, experts, count, elements = each.outputs * each.rank](SafetensorsWriter& writer, const std::string& as) {
        std::vector<float> all(elements * count);
        for (const AdapterPair& pair : experts) {
          const std::vector<float> own = values_of(pair.stem + kLoraB, 0, elements);
          for (int64_t at = 0; at < elements; ++at) all[at * count + pair.expert] = own[at];
        }
        writer.write(as, 0, all);
      });
}

void PeftContents::add_token_rows(const std::string& table, const TensorInfo& changes) {
  add(table + kPeftTokenRows, changes.shape, [this, changes](SafetensorsWriter& writer, const std::string& as) {
    std::vector<float> rows = values_of(changes.name, 0, element_count(changes.shape));
    const std::vector<float>& base = adapter_.excerpt.at(changes.name);
    for (size_t at = 0; at < rows.size(); ++at) rows[at] += base.at(at);
    writer.write(as, 0, rows);
  });
}

// PEFT wants all the tensors of both modules, also where it ties them.
void PeftContents::add_tied_head() {
  const TensorNames& names = adapter_.model.names;
  for (const TensorInfo& tensor : adapter_.tensors) {
    const std::optional<std::string> twin = names.twin_of(tensor.name);
    if (twin && adapter_.lora.owns(tensor.name)) add_copy(*twin, tensor);
  }
  for (const auto& [kept, twin] : names.tied_biases) {
    if (adapter_.lora.owns(kept)) continue;
    const std::vector<float>* bias = &adapter_.excerpt.at(kept);
    add(twin, {std::ssize(*bias)},
        [bias](SafetensorsWriter& writer, const std::string& as) { writer.write(as, 0, *bias); });
  }
}

std::string PeftContents::config() const {
  const Lora& lora = adapter_.lora;
  const ModelConfig& model = adapter_.model;
  nlohmann::json config = {{"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"base_model_name_or_path", nullptr},
                           {"r", lora.rank},      {"lora_alpha", lora.alpha}, {"lora_dropout", lora.dropout},
                           {"bias", "none"},      {"inference_mode", true}};
  if (!adapter_.base.name.empty()) config["base_model_name_or_path"] = adapter_.base.name;
  if (!adapter_.base.revision.empty()) config["revision"] = adapter_.base.revision;
  if (lora.rank_stabilised) config["use_rslora"] = true;
  if (model.transposed_projections) config["fan_in_fan_out"] = true;
  if (model.masked_lm) {  // PEFT has no such task.
    config["task_type"] = nullptr;
    config["auto_mapping"] = {{"base_model_class", model.architecture}, {"parent_library", "transformers"}};
  }
  describe_targets(config, adapter_);
  std::set<std::string> whole;
  for (const TensorInfo& tensor : adapter_.tensors) {
    if (const auto module = lora.whole_module_of(tensor.name)) whole.insert(loaded_name(*module));
    if (const auto table = table_changed_by(tensor.name)) {
      config["trainable_token_indices"][table->substr(table->rfind('.') + 1)] = lora.tokens;
    }
  }
  if (trains_tied_tables()) {
    whole.insert(lora.whole_module_of(model.names.head + ".weight").value_or(model.names.head));
    config["ensure_weight_tying"] = true;
  }
  if (!whole.empty()) config["modules_to_save"] = whole;
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

void PeftContents::write_weights(const std::filesystem::path& file) const {
  std::vector<StoredTensor> stored;
  for (const Entry& entry : entries_) stored.push_back(entry.stored);
  StoredMetadata metadata = {{"format", "pt"},
                             {kBaseTensorsKey, adapter_.base.tensors},
                             {kBaseCodesKey, adapter_.base.codes},
                             {kPrecisionKey, adapter_.base.precision}};
  std::erase_if(metadata, [](const auto& entry) { return entry.second.empty(); });
  SafetensorsWriter writer(file, stored, metadata);
  for (const Entry& entry : entries_) entry.write(writer, entry.stored.name);
  writer.finish();
}

}  // namespace spillway
