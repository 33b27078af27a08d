#include "models/hf/source_layout.h"

#include <algorithm>
#include <set>

#include "models/families/families.h"
#include "runtime/base/transpose.h"

namespace spillway {

SourceLayout::SourceLayout(const Json& config, const ExportedTensors& tensors, const TensorSource* values)
    : values_(values),
      tensors_{.type = tensors.type, .seed = tensors.seed, .max_shard_bytes = tensors.max_shard_bytes} {
  add_model(tensors, families::read(config).names);
  add_unused(tensors, read_quantization(config));
}

void SourceLayout::add_model(const ExportedTensors& given, const TensorNames& names) {
  std::map<std::string, size_t> positions;
  for (const TensorInfo& tensor : given.model) {
    std::optional<FusedExpert> fused = names.fused_expert_of(tensor);
    if (fused && !names.experts.saved_fused && !given.stored_names.contains(fused->name)) fused.reset();
    const std::string& usual = fused ? fused->name : tensor.name;
    const std::string name = given.stored_names.contains(usual) ? given.stored_names.at(usual) : usual;
    const auto [position, is_new] = positions.try_emplace(name, tensors_.model.size());
    if (is_new) tensors_.model.push_back({name, fused ? fused->stored_shape(0) : tensor.shape});
    if (given.other_types.contains(tensor.name)) tensors_.other_types[name] = given.other_types.at(tensor.name);

    Joined& joined = joined_[name];
    const size_t index = fused ? fused->first / element_count(tensor.shape) : 0;
    joined.parts.resize(std::max(joined.parts.size(), index + 1));
    joined.parts[index] = tensor.name;
    joined.part_shape = tensor.shape;
    if (!fused) continue;
    joined.transposed = fused->transposed;
    int64_t& experts = tensors_.model[position->second].shape[0];
    experts = std::max(experts, fused->expert + 1);
  }
}

void SourceLayout::add_unused(const ExportedTensors& given, const Quantization& scheme) {
  std::map<std::string, ShardTensor> by_name;
  for (const ShardTensor& tensor : given.unused) by_name.emplace(tensor.stored->name, tensor);
  const FindTensor find = [&](const std::string& name) {
    return by_name.contains(name) ? std::optional(by_name.at(name)) : std::nullopt;
  };
  std::set<std::string> decoded;
  for (const auto& entry : by_name) {
    const std::shared_ptr<const QuantisedTensor> quantised = find_quantised(entry.first, scheme, find);
    if (!quantised) continue;
    quantised_[entry.first] = quantised;
    tensors_.model.push_back({entry.first, quantised->shape()});
    for (const ShardTensor& part : quantised->parts()) decoded.insert(part.stored->name);
  }
  for (const ShardTensor& tensor : given.unused) {
    const std::string& name = tensor.stored->name;
    if (decoded.contains(name)) continue;
    tensors_.unused.push_back(tensor);
    if (given.other_types.contains(name)) tensors_.other_types[name] = given.other_types.at(name);
  }
}

const std::vector<float>& SourceLayout::whole(const std::string& part, int64_t elements) const {
  constexpr int64_t kPiece = 2 * kMiB;
  if (held_name_ == part) return held_;
  held_.resize(elements);
  for (int64_t first = 0; first < elements; first += kPiece) {
    values_->read(part, first, std::span(held_).subspan(first, std::min(kPiece, elements - first)));
  }
  held_name_ = part;
  return held_;
}

void SourceLayout::read(const std::string& name, int64_t first, std::span<float> out) const {
  if (quantised_.contains(name)) return quantised_.at(name)->read(first, tensors_.type, out);
  const auto& [parts, shape, transposed] = joined_.at(name);
  const int64_t each = element_count(shape);
  while (!out.empty()) {
    const std::string& part = parts[first / each];
    const std::span piece = out.first(std::min(std::ssize(out), each - first % each));
    if (transposed) {
      read_transposed(whole(part, each).data(), shape[0], shape[1], first % each, piece);
    } else {
      values_->read(part, first % each, piece);
    }
    first += std::ssize(piece);
    out = out.subspan(piece.size());
  }
}

}  // namespace spillway
