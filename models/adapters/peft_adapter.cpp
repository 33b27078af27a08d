#include "models/adapters/peft_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <regex>
#include <set>

#include "models/adapters/peft_config.h"
#include "models/adapters/targets.h"
#include "runtime/base/hash.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

fs::path weights_in(const fs::path& folder) {
  std::error_code absent;
  if (!fs::exists(folder / kAdapterWeightsFile, absent) && fs::exists(folder / "adapter_model.bin", absent)) {
    refuse("{} holds a pickle, which can run code; load it with PEFT and save it again, as safetensors",
           folder.string());
  }
  return folder / kAdapterWeightsFile;
}

std::optional<std::string> without_end(const std::string& name, std::string_view end) {
  return name.ends_with(end) ? std::optional(name.substr(0, name.size() - end.size())) : std::nullopt;
}

std::string without(std::string name, std::string_view part) {
  const size_t at = name.find(part);
  return at == std::string::npos ? name : name.erase(at, part.size());
}

bool same_values(const SafetensorsReader& file, const StoredTensor& stored, const TensorSource& other,
                 const std::string& name) {
  std::vector<float> ours;
  std::vector<float> theirs;
  const int64_t count = element_count(stored.shape);
  for (int64_t first = 0; first < count; first += std::ssize(ours)) {
    ours.resize(std::min(kMiB, count - first));
    theirs.resize(ours.size());
    file.read(stored, first, ours);
    other.read(name, first, theirs);
    if (ours != theirs) return false;
  }
  return true;
}

}  // namespace

// The graph's names for those in the file. PEFT's depend on whether the language model lay in a wrapper that also sees.
class PeftAdapter::Names {
 public:
  struct Mixture {
    std::string prefix;
    int64_t experts = 0;
    int64_t hidden = 0;
    int64_t intermediate = 0;
  };

  explicit Names(const ModelConfig& model) {
    for (const TensorInfo& tensor : model.graph({}, {}).tensors()) {
      if (const size_t at = tensor.name.find(".experts."); at != std::string::npos) {
        if (!tensor.name.ends_with("." + model.names.experts.down + ".weight")) continue;
        const std::string prefix = tensor.name.substr(0, at + 1);
        Mixture& mixture = mixtures_[plain(prefix + "experts")];
        mixture = {prefix, mixture.experts + 1, tensor.shape[0], tensor.shape[1]};
        if (mixture.experts > 1) continue;
        for (const char* projection : {kExpertsGateUp, kExpertsDown}) add_module(prefix + projection);
        continue;
      }
      tensors_[plain(tensor.name)] = tensor.name;
      if (const auto twin = model.names.twin_of(tensor.name)) tensors_[plain(*twin)] = *twin;
      add_module(module_of(tensor.name));
    }
  }

  const std::string* tensor(const std::string& theirs) const { return find(tensors_, theirs); }
  const Mixture* mixture(const std::string& theirs) const { return find(mixtures_, theirs); }

  // One glob for a module that all its layers have alike, and otherwise each by its name. The texts follow them.
  std::vector<std::string> globs_for(const std::map<std::string, std::string>& modules) const {
    std::set<std::string> globs;
    for (const auto& [module, text] : modules) {
      const std::string glob = in_any_layer(module);
      const auto is_alike = [&, &own = text](const std::string& other) {
        return modules.contains(other) && modules.at(other) == own;
      };
      const auto alike = layers_.find(glob);
      globs.insert((alike != layers_.end() && std::ranges::all_of(alike->second, is_alike) ? glob : module) + text);
    }
    return {globs.begin(), globs.end()};
  }

 private:
  static std::string plain(const std::string& name) { return without(loaded_name(name), "language_model."); }
  std::string in_any_layer(const std::string& module) const { return std::regex_replace(module, number_, ".*[0-9]."); }
  void add_module(const std::string& module) { layers_[in_any_layer(module)].insert(module); }

  template <class T>
  static const T* find(const std::unordered_map<std::string, T>& all, const std::string& theirs) {
    const auto found = all.find(plain(theirs));
    return found == all.end() ? nullptr : &found->second;
  }

  std::regex number_{R"(\.\d+\.)"};
  std::unordered_map<std::string, std::string> tensors_;
  std::unordered_map<std::string, Mixture> mixtures_;
  std::unordered_map<std::string, std::set<std::string>> layers_;
};

bool is_peft_adapter(const fs::path& folder) {
  std::error_code absent;
  return !folder.empty() && fs::exists(folder / kAdapterConfigFile, absent);
}

uint64_t adapter_fingerprint(const fs::path& folder) {
  return Hash().add(File::open(folder / kAdapterConfigFile).hash()).add(File::open(weights_in(folder)).hash()).value();
}

AdapterBase base_named_by(const fs::path& folder) {
  const PeftConfig config(folder / kAdapterConfigFile);
  StoredMetadata metadata = SafetensorsReader(weights_in(folder)).metadata();
  return {config.base(), config.revision(), metadata[kBaseTensorsKey], metadata[kBaseCodesKey],
          metadata[kPrecisionKey]};
}

PeftAdapter::PeftAdapter(const fs::path& folder, const ModelConfig& model) : file_(weights_in(folder)) {
  const PeftConfig config(folder / kAdapterConfigFile);
  const Names names(model);
  lora_ = config.lora();
  for (const StoredTensor& stored : file_.tensors()) {
    if (!stored.name.starts_with(kPeftPrefix) || !dtype_of_stored(stored.type)) {
      reject(stored.name, "has not the name and type of an adapter's; save the adapter with PEFT's save_pretrained");
    }
    const std::string name = without(stored.name, kPeftPrefix);
    if (const auto stem = without_end(name, kLoraA)) {
      add_pair(*stem, config, names);
    } else if (const auto other = without_end(stored.name, kLoraB); other && file_.find(*other + kLoraA) != nullptr) {
      continue;
    } else if (const auto table = without_end(name, kPeftTokenRows)) {
      add_token_rows(*table, stored, config, names);
    } else if (const std::string* ours = names.tensor(without(without(name, ".token_adapter"), kPeftInner)); !ours) {
      reject(
          stored.name,
          "is nothing that Spillway trains in this model; merge the adapter with PEFT, and give the result as --model");
    } else if (config.saves(name)) {
      places_[*ours] = {&stored, stored.shape};
    } else {
      of_base_[*ours] = &stored;
    }
  }
  if (targets_.empty()) refuse("{} holds no lora_A and lora_B; save the adapter again", file_.path().string());
  settle_tying(model.names, config.keeps_tying());
  settle_tokens(model.names);
  std::map<std::string, std::string> whole;
  for (const auto& [name, place] : places_) {
    if (!is_adapter(name)) whole[module_of(name)];
  }
  lora_.targets = names.globs_for(targets_);
  lora_.whole_modules = names.globs_for(whole);
}

void PeftAdapter::reject(const std::string& tensor, std::string_view why) const {
  refuse("{}: tensor {} {}", file_.path().string(), tensor, why);
}

void PeftAdapter::add_pair(const std::string& stem, const PeftConfig& config, const Names& names) {
  const StoredTensor& a = *file_.find(kPeftPrefix + stem + kLoraA);
  const StoredTensor* b = file_.find(kPeftPrefix + stem + kLoraB);
  if (b == nullptr || a.shape.size() != 2 || b->shape.size() != 2 || a.shape[0] != b->shape[1]) {
    reject(a.name, "has no lora_B that goes with it; save the adapter again");
  }
  const std::string module = without(stem, kPeftInner);
  if (names.mixture(module) != nullptr) return add_experts(module, a, *b, config, names);
  const std::string* weight = names.tensor(module + ".weight");
  if (weight == nullptr) {
    reject(a.name,
           "adapts no projection of this language model; give its base as --model, or merge it with PEFT and give the "
           "result");
  }
  const std::string projection = module_of(*weight);
  const bool as_module = config.targets(module);
  if (!as_module && kind_of(projection) != ProjectionKind::kRouter) {
    reject(a.name,
           "is not among the config's targets, so PEFT would leave it out; use the config that was saved with it");
  }
  add_target(projection, as_module ? module : module + ".weight", a, 1, config);
  places_[projection + kLoraA] = {&a, a.shape};
  places_[projection + kLoraB] = {b, b->shape};
}

// The file does not say which of the experts' two tensors a pair adapts, but its shapes do.
void PeftAdapter::add_experts(const std::string& module, const StoredTensor& a, const StoredTensor& b,
                              const PeftConfig& config, const Names& names) {
  const auto& [prefix, experts, hidden, intermediate] = *names.mixture(module);
  const bool down = a.shape[1] == intermediate && b.shape[0] == hidden;
  if (!down && (a.shape[1] != hidden || b.shape[0] != 2 * intermediate)) {
    reject(a.name,
           "fits neither tensor of this model's experts; give its base as --model, or merge it with the PEFT that "
           "saved it");
  }
  const std::string projection = prefix + (down ? kExpertsDown : kExpertsGateUp);
  add_target(projection, module + projection.substr(projection.rfind('.')), a, experts, config);
  const int64_t rank = a.shape[0] / experts;
  for (int64_t expert = 0; expert < experts; ++expert) {
    places_[expert_stem(projection, expert) + kLoraA] = {&a, {rank, a.shape[1]}, expert, experts};
    places_[expert_stem(projection, expert) + kLoraB] = {&b, {b.shape[0], rank}, expert, experts};
  }
}

void PeftAdapter::add_target(const std::string& projection, const std::string& theirs, const StoredTensor& a,
                             int64_t experts, const PeftConfig& config) {
  const int64_t rank = config.rank_of(theirs);
  const double alpha = config.alpha_of(theirs);
  if (a.shape[0] != rank * experts) {
    reject(a.name, fmt::format("has {} rows, and the config asks for {}; use the config that was saved with it",
                               a.shape[0], rank * experts));
  }
  std::string& own = targets_[projection];
  if (rank != lora_.rank || alpha != lora_.alpha) own = fmt::format("={}", rank);
  if (alpha != lora_.alpha) own += fmt::format(":{}", alpha);
}

void PeftAdapter::add_token_rows(const std::string& table, const StoredTensor& stored, const PeftConfig& config,
                                 const Names& names) {
  const std::string* weight = names.tensor(table + ".weight");
  const std::vector<int32_t> tokens = config.tokens_of(table);
  const std::set<int32_t> sorted(tokens.begin(), tokens.end());
  if (weight == nullptr || tokens.empty() || stored.shape.size() != 2 || stored.shape[0] != std::ssize(sorted) ||
      sorted.size() != tokens.size()) {
    reject(stored.name,
           "does not go with the model and trainable_token_indices; use the config that was saved with it");
  }
  if (!lora_.tokens.empty() && !std::ranges::equal(sorted, lora_.tokens)) {
    reject(stored.name,
           "has other trainable_token_indices than the other table; merge the adapter with PEFT, and give the result "
           "as --model");
  }
  lora_.tokens.assign(sorted.begin(), sorted.end());
  places_[module_of(*weight) + kTokenChanges] = {.stored = &stored, .shape = stored.shape, .tokens = tokens};
}

// PEFT trains a copy of each module that it saves, and keeps tied ones together only if the config asks for that.
void PeftAdapter::settle_tying(const TensorNames& names, bool keeps_tying) {
  const std::string embedding = names.embedding + ".weight";
  const std::string head = names.head + ".weight";
  if (!names.tied) return;
  const bool both = places_.contains(embedding) && places_.contains(head);
  unties_ = (places_.contains(embedding) || places_.contains(head)) &&
            (!keeps_tying || !places_.contains(embedding) ||
             (both && (places_.at(embedding).shape != places_.at(head).shape ||
                       !same_values(file_, *places_.at(embedding).stored, file_, places_.at(head).stored->name))));
  if (unties_) return;
  places_.erase(head);
  of_base_.erase(head);
  for (const auto& [kept, twin] : names.tied_biases) {
    if (places_.contains(twin) && !places_.contains(kept)) of_base_[kept] = places_.at(twin).stored;
    places_.erase(twin);
    of_base_.erase(twin);
  }
}

void PeftAdapter::settle_tokens(const TensorNames& names) {
  const bool of_embedding = places_.contains(names.embedding + kTokenChanges);
  const bool of_head = places_.contains(names.head + kTokenChanges);
  if ((!names.tied || unties_) && of_embedding != of_head) lora_.only_table = of_head ? names.head : names.embedding;
}

void PeftAdapter::require_fit(const std::vector<TensorInfo>& tensors, const TensorSource& base) const {
  std::unordered_map<std::string_view, const Shape*> shapes;
  for (const TensorInfo& tensor : tensors) shapes[tensor.name] = &tensor.shape;
  for (const auto& [name, place] : places_) {
    const auto found = shapes.find(name);
    if (found == shapes.end()) {
      reject(place.stored->name,
             "is nothing that this run trains; leave out the --lora-* flags, or merge the adapter with PEFT");
    }
    const Shape& shape = *found->second;
    const std::optional<std::string> table = table_changed_by(name);
    if (table && std::ranges::max(place.tokens) >= (*shapes.at(*table + ".weight"))[0]) {
      reject(place.stored->name,
             "has rows of tokens that the model lacks; put the adapter's tokenizer into the folder of --model");
    }
    if (table ? place.shape[1] == shape[1] : place.shape == shape) continue;
    reject(place.stored->name,
           fmt::format("has shape {}, but the model needs {}; give its base, with its tokenizer, as --model",
                       format_shape(place.shape), format_shape(shape)));
  }
  for (const auto& [name, stored] : of_base_) {
    if (shapes.contains(name) && *shapes.at(name) == stored->shape && same_values(file_, *stored, base, name)) continue;
    reject(stored->name, "differs from the model's; to train it on, add its module to modules_to_save in the config");
  }
}

}  // namespace spillway
