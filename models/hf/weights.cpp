#include "models/hf/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <set>

#include "models/hf/config.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 8;
  if (names.size() <= kShown) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(std::span(names).first(kShown), ", "), names.size() - kShown);
}

// Finds tensors under any of their spellings, plain or quantised.
class Finder {
 public:
  struct Found {
    std::string name;
    WeightFiles::Place place;
  };

  Finder(const Shards& shards, const TensorNames& names, const Quantization& scheme)
      : shards_(shards), names_(names), scheme_(scheme) {}

  std::optional<Found> find(const std::string& name) {
    for (const std::string& spelling : names_.spellings_of(name)) {
      if (const auto quantised = quantised_as(spelling)) {
        return Found{spelling, {.tensor = quantised->parts().front(), .quantised = quantised}};
      }
      if (const std::optional<ShardTensor> plain = shards_.find(spelling)) return Found{spelling, {*plain}};
    }
    return std::nullopt;
  }

 private:
  // The experts of a fused tensor share one.
  std::shared_ptr<const QuantisedTensor> quantised_as(const std::string& spelling) {
    if (const auto known = known_.find(spelling); known != known_.end()) return known->second;
    auto found = find_quantised(spelling, scheme_, [&](const std::string& part) { return shards_.find(part); });
    if (found) known_[spelling] = found;
    return found;
  }

  const Shards& shards_;
  const TensorNames& names_;
  const Quantization& scheme_;
  std::map<std::string, std::shared_ptr<const QuantisedTensor>> known_;
};

// Checks the type and the shape, and says where the tensor lies in what was found.
WeightFiles::Place place_in(WeightFiles::Place place, const TensorInfo& wanted, std::optional<FusedExpert> fused) {
  const StoredTensor& stored = *place.tensor.stored;
  const std::string file = place.tensor.file->path().string();
  const std::optional<DType> type = dtype_of_stored(stored.type);
  if (!type && !place.quantised) {
    refuse("{}: tensor {} is {}, which cannot be trained; use the model's bf16, fp16 or fp32 release", file,
           stored.name, stored.type);
  }
  place.type = type.value_or(DType::kFp32);
  const Shape& has = place.quantised ? place.quantised->shape() : stored.shape;
  Shape shape = wanted.shape;
  if (fused) {
    // Codes always run along a matrix's inputs.
    place.transposed = fused->transposed = fused->transposed && !place.quantised;
    place.first = fused->first;
    // The router's shape says whether the number of experts is right.
    shape = fused->stored_shape(std::max(fused->expert + 1, has.size() == 3 ? has[0] : 0));
  }
  if (has != shape) {
    refuse("{}: tensor {} has shape {}, but config.json asks for {}; use the config that was saved with these weights",
           file, stored.name, format_shape(has), format_shape(shape));
  }
  return place;
}

bool same_values(const ShardTensor& left, const ShardTensor& right) {
  if (left.stored->shape != right.stored->shape || !dtype_of_stored(right.stored->type)) return false;
  std::atomic<bool> same = true;
  parallel_blocks(element_count(left.stored->shape), 64 * 1024, [&](int64_t begin, int64_t end) {
    if (!same) return;
    std::vector<float> ours(end - begin);
    std::vector<float> theirs(end - begin);
    left.file->read(*left.stored, begin, ours);
    right.file->read(*right.stored, begin, theirs);
    if (std::memcmp(ours.data(), theirs.data(), ours.size() * sizeof(float)) != 0) same = false;
  });
  return same;
}

void check_tied(const ShardTensor& embedding, const ShardTensor& head) {
  if (embedding.stored == head.stored || same_values(embedding, head)) return;
  refuse(
      "{}: tensor {} differs from {}, though config.json ties them; set tie_word_embeddings to false there to train "
      "both",
      head.file->path().string(), head.stored->name, embedding.stored->name);
}

// A module of which the model uses nothing, such as a tower, is named once.
std::vector<std::string> by_module(const std::vector<ShardTensor>& unused, const std::set<std::string>& used) {
  const auto module_of = [&](const std::string& name) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      std::string module = name.substr(0, dot + 1);
      const auto next = used.lower_bound(module);
      if (next == used.end() || !next->starts_with(module)) return module;
    }
    return name;
  };
  std::map<std::string, std::vector<std::string>> modules;
  for (const ShardTensor& tensor : unused) modules[module_of(tensor.stored->name)].push_back(tensor.stored->name);
  std::vector<std::string> shown;
  shown.reserve(modules.size());
  for (const auto& [module, names] : modules) {
    shown.push_back(names.size() == 1 ? names[0] : fmt::format("{}* ({} tensors)", module, names.size()));
  }
  return shown;
}

void report_unused(const Shards& shards, const std::vector<std::string>& unused, const Notify& notify) {
  const std::string folder = shards.listing().parent_path().string();
  if (!unused.empty()) notify(fmt::format("{}: tensors that the model does not use: {}", folder, some_of(unused)));
  if (const std::vector<std::string> stray = shards.stray_files(); !stray.empty()) {
    notify(
        fmt::format("{}: going by {} and ignoring {}", folder, shards.listing().filename().string(), some_of(stray)));
  }
}

}  // namespace

WeightFiles::WeightFiles(Shards shards, std::vector<TensorInfo> wanted, const TensorNames& names, const Notify& notify,
                         const Quantization& scheme)
    : shards_(std::move(shards)), wanted_(std::move(wanted)) {
  open(names, scheme, notify);
}

WeightFiles::WeightFiles(const std::filesystem::path& folder, const Json& config, const Notify& notify)
    : shards_(folder, config) {
  const ModelConfig model = read_model_config(config);
  wanted_ = model.graph({}, {}).tensors();
  open(model.names, read_quantization(config), notify);
}

void WeightFiles::open(const TensorNames& names, const Quantization& scheme, const Notify& notify) {
  Finder finder(shards_, names, scheme);
  std::vector<std::string> missing;
  for (const TensorInfo& tensor : wanted_) {
    std::optional<Finder::Found> found = finder.find(tensor.name);
    // A model that was saved with tied tensors may keep either name.
    if (const std::optional<std::string> twin = names.twin_of(tensor.name); twin && !found) found = finder.find(*twin);
    const std::optional<FusedExpert> fused = found ? std::nullopt : names.fused_expert_of(tensor);
    if (fused) found = finder.find(fused->name);
    if (!found) {
      missing.push_back(tensor.name);
      continue;
    }
    places_.emplace(tensor.name, place_in(found->place, tensor, fused));
    if (names.exports_as_stored && (fused || found->name != tensor.name)) {
      stored_names_[fused ? fused->name : tensor.name] = found->name;
    }
  }
  if (!missing.empty()) {
    const bool only_head =
        std::ranges::all_of(missing, [&](const std::string& name) { return name.starts_with(names.head + "."); });
    refuse("{} lacks {}; {}", shards_.listing().string(), some_of(missing),
           only_head ? "if the model shares its head with the embedding, set tie_word_embeddings to true in config.json"
                     : "use the config.json that was saved with these weights");
  }
  for (const TensorInfo& tensor : wanted_) {
    const std::optional<std::string> twin = names.twin_of(tensor.name);
    if (const auto head = twin ? finder.find(*twin) : std::nullopt) {
      check_tied(places_.at(tensor.name).tensor, head->place.tensor);
    }
  }
  choose_stored_type();
  find_unused(names, notify);
}

void WeightFiles::choose_stored_type() {
  std::map<DType, int64_t> elements = {{DType::kFp32, 0}};
  for (const TensorInfo& tensor : wanted_) {
    if (const Place& place = places_.at(tensor.name); !place.quantised)
      elements[place.type] += element_count(tensor.shape);
  }
  stored_type_ = std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
  for (auto& [name, place] : places_) {
    if (place.quantised) place.type = stored_type_;
  }
}

void WeightFiles::find_unused(const TensorNames& names, const Notify& notify) {
  std::set<std::string> used;
  const auto use = [&](const std::string& name) {
    for (const std::string& spelling : names.spellings_of(name)) used.insert(spelling);
  };
  for (const TensorInfo& tensor : wanted_) {
    use(tensor.name);
    if (const std::optional<std::string> twin = names.twin_of(tensor.name)) use(*twin);
    if (const std::optional<FusedExpert> fused = names.fused_expert_of(tensor)) use(fused->name);
    if (const auto& quantised = places_.at(tensor.name).quantised) {
      for (const ShardTensor& part : quantised->parts()) used.insert(part.stored->name);
    }
  }
  std::set<std::string> seen;
  for (const ShardTensor& tensor : shards_.tensors()) {
    const std::string& name = tensor.stored->name;
    if (!used.contains(name) && seen.insert(name).second) unused_.push_back(shards_.find(name).value_or(tensor));
  }
  std::ranges::sort(unused_, {}, [](const ShardTensor& tensor) -> const std::string& { return tensor.stored->name; });
  if (notify) report_unused(shards_, by_module(unused_, used), notify);
}

const WeightFiles::Place& WeightFiles::place_of(const std::string& name) const {
  const auto found = places_.find(name);
  if (found == places_.end()) fail("tensor {} was not asked of {}", name, shards_.listing().string());
  return found->second;
}

Codes WeightFiles::codes_of(const std::string& name) const {
  const Place& place = place_of(name);
  return place.quantised ? place.quantised->codes() : Codes::kPlain;
}

void WeightFiles::read(const std::string& name, int64_t first, std::span<float> out) const {
  const Place& place = place_of(name);
  if (place.quantised) return place.quantised->read(place.first + first, place.type, out);
  if (place.transposed) return transposed_->read(place.tensor, place.first, first, out);
  place.tensor.file->read(*place.tensor.stored, place.first + first, out);
}

void WeightFiles::read_codes(const std::string& name, int64_t first, const CodeRun& out) const {
  const Place& place = place_of(name);
  if (!place.quantised || place.quantised->codes() != out.codes) return TensorSource::read_codes(name, first, out);
  place.quantised->read_codes(place.first + first, out);
}

}  // namespace spillway
