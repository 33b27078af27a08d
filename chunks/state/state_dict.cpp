#include "chunks/state/state_dict.h"

#include <algorithm>
#include <set>

#include "runtime/io/safetensors.h"

namespace spillway {
namespace {

class DictSource final : public TensorSource {
 public:
  explicit DictSource(const StateDict& dict) : dict_(dict) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    std::copy_n(dict_.at(name).values.begin() + first, out.size(), out.begin());
  }

 private:
  const StateDict& dict_;
};

std::string some_of(const std::vector<std::string>& names) {
  if (names.empty()) return "none";
  return names.size() == 1 ? names[0] : fmt::format("{} and {} more", names[0], names.size() - 1);
}

void check_shape(const TensorInfo& tensor, const StateTensor& given) {
  if (given.shape == tensor.shape && std::ssize(given.values) == element_count(tensor.shape)) return;
  refuse("the state dict has {} with shape {} and {} values, but the model's has shape {}", tensor.name,
         format_shape(given.shape), given.values.size(), format_shape(tensor.shape));
}

}  // namespace

std::vector<TensorInfo> tensors_with(Field field, std::span<const Parameter> parameters, const StateFormat& format) {
  std::vector<TensorInfo> tensors;
  if (field != Field::kWeight && field != Field::kGradient && format.moments == Moments::kNone) return tensors;
  for (const Parameter& parameter : parameters) {
    if (field != Field::kWeight && !parameter.trainable) continue;
    tensors.insert(tensors.end(), parameter.parts.begin(), parameter.parts.end());
  }
  return tensors;
}

StateDict get_state_dict(const TensorSource& source, std::span<const TensorInfo> tensors) {
  StateDict dict;
  for (const TensorInfo& tensor : tensors) {
    StateTensor& entry = dict[tensor.name] = {tensor.shape, std::vector<float>(element_count(tensor.shape))};
    source.read(tensor.name, 0, entry.values);
  }
  return dict;
}

void for_each_state_shard(const TensorSource& source, std::span<const TensorInfo> tensors, int64_t max_bytes,
                          const std::function<void(StateDict shard)>& visit) {
  const auto bytes_of = [&](size_t index) { return element_count(tensors[index].shape) * size_of(DType::kFp32); };
  while (!tensors.empty()) {
    size_t count = 1;
    for (int64_t bytes = bytes_of(0); count < tensors.size() && bytes + bytes_of(count) <= max_bytes; ++count) {
      bytes += bytes_of(count);
    }
    visit(get_state_dict(source, tensors.first(count)));
    tensors = tensors.subspan(count);
  }
}

KeyMismatch load_state_dict(ChunkManager& chunks, Field field, std::span<const TensorInfo> tensors,
                            const StateDict& dict, Strictness strictness) {
  KeyMismatch mismatch;
  std::set<std::string> matched;
  for (const TensorInfo& tensor : tensors) {
    if (const auto given = dict.find(tensor.name); given == dict.end()) {
      mismatch.missing.push_back(tensor.name);
    } else {
      check_shape(tensor, given->second);
      matched.insert(tensor.name);
    }
  }
  for (const auto& entry : dict) {
    if (!matched.contains(entry.first)) mismatch.unexpected.push_back(entry.first);
  }
  if (strictness == Strictness::kStrict && !(mismatch.missing.empty() && mismatch.unexpected.empty())) {
    refuse("the state dict does not match the model. Missing: {}. Unexpected: {}. A lenient load takes the rest",
           some_of(mismatch.missing), some_of(mismatch.unexpected));
  }
  chunks.load(field, DictSource(dict), [&](const std::string& name) { return matched.contains(name); });
  return mismatch;
}

}  // namespace spillway
