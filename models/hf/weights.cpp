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

std::optional<ShardTensor> locate(const Shards& shards, const std::string& name, const TensorNames& names) {
  for (const std::string& spelling : names.spellings_of(name)) {
    if (const std::optional<ShardTensor> found = shards.find(spelling)) return found;
  }
  // A model that was saved with tied tensors may keep either name.
  const std::optional<std::string> twin = names.twin_of(name);
  return twin ? shards.find(*twin) : std::nullopt;
}

// The router's shape says whether the number of experts is right.
Shape fused_shape(const FusedExpert& fused, const Shape& stored) {
  return {std::max(fused.expert + 1, stored.size() == 3 ? stored[0] : 0), fused.shape[0], fused.shape[1]};
}

DType check_tensor(const ShardTensor& tensor, const Shape& shape) {
  const StoredTensor& stored = *tensor.stored;
  const std::optional<DType> type = dtype_of_stored(stored.type);
  if (!type) {
    refuse("{}: tensor {} is {}, which cannot be trained; use the model's bf16, fp16 or fp32 release",
           tensor.file->path().string(), stored.name, stored.type);
  }
  if (stored.shape != shape) {
    refuse("{}: tensor {} has shape {}, but config.json asks for {}; use the config that was saved with these weights",
           tensor.file->path().string(), stored.name, format_shape(stored.shape), format_shape(shape));
  }
  return *type;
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

void report_unused(const Shards& shards, const std::vector<ShardTensor>& tensors, const Notify& notify) {
  std::vector<std::string> unused;
  for (const ShardTensor& tensor : tensors) unused.push_back(tensor.stored->name);
  const std::string folder = shards.listing().parent_path().string();
  if (!unused.empty()) notify(fmt::format("{}: tensors that the model does not use: {}", folder, some_of(unused)));
  if (const std::vector<std::string> stray = shards.stray_files(); !stray.empty()) {
    notify(
        fmt::format("{}: going by {} and ignoring {}", folder, shards.listing().filename().string(), some_of(stray)));
  }
}

}  // namespace

WeightFiles::WeightFiles(Shards shards, std::vector<TensorInfo> wanted, const TensorNames& names, const Notify& notify)
    : shards_(std::move(shards)), wanted_(std::move(wanted)) {
  open(names, notify);
}

WeightFiles::WeightFiles(const std::filesystem::path& folder, const Json& config, const Notify& notify)
    : shards_(folder, config) {
  const ModelConfig model = read_model_config(config);
  wanted_ = model.graph({}, {}).tensors();
  open(model.names, notify);
}

void WeightFiles::open(const TensorNames& names, const Notify& notify) {
  std::vector<std::string> missing;
  std::map<DType, int64_t> elements = {{DType::kFp32, 0}};
  for (const TensorInfo& tensor : wanted_) {
    std::optional<ShardTensor> found = locate(shards_, tensor.name, names);
    const std::optional<FusedExpert> fused = found ? std::nullopt : names.fused_expert_of(tensor);
    if (fused) found = locate(shards_, fused->name, names);
    if (!found) {
      missing.push_back(tensor.name);
      continue;
    }
    const DType type = check_tensor(*found, fused ? fused_shape(*fused, found->stored->shape) : tensor.shape);
    elements[type] += element_count(tensor.shape);
    places_.emplace(tensor.name, Place{*found, type, fused ? fused->first : 0});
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
    if (const std::optional<ShardTensor> head = twin ? shards_.find(*twin) : std::nullopt) {
      check_tied(places_.at(tensor.name).tensor, *head);
    }
  }
  stored_type_ = std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; })->first;
  find_unused(names);
  if (notify) report_unused(shards_, unused_, notify);
}

void WeightFiles::find_unused(const TensorNames& names) {
  std::set<std::string> taken;
  const auto take = [&](const std::string& name) {
    for (const std::string& spelling : names.spellings_of(name)) taken.insert(spelling);
  };
  for (const TensorInfo& tensor : wanted_) {
    take(tensor.name);
    if (const std::optional<std::string> twin = names.twin_of(tensor.name)) take(*twin);
    if (const std::optional<FusedExpert> fused = names.fused_expert_of(tensor)) take(fused->name);
  }
  for (const ShardTensor& tensor : shards_.tensors()) {
    const std::string& name = tensor.stored->name;
    if (taken.insert(name).second) unused_.push_back(shards_.find(name).value_or(tensor));
  }
  std::ranges::sort(unused_, {}, [](const ShardTensor& tensor) -> const std::string& { return tensor.stored->name; });
}

const WeightFiles::Place& WeightFiles::place_of(const std::string& name) const {
  const auto found = places_.find(name);
  if (found == places_.end()) fail("tensor {} was not asked of {}", name, shards_.listing().string());
  return found->second;
}

void WeightFiles::read(const std::string& name, int64_t first, std::span<float> out) const {
  const Place& place = place_of(name);
  place.tensor.file->read(*place.tensor.stored, place.first + first, out);
}

}  // namespace spillway
