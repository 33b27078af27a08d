#include "models/hf/tensor_names.h"

#include <string_view>

namespace spillway {

std::vector<std::string> TensorNames::spellings_of(const std::string& name) const {
  std::vector<std::string> names = {name};
  for (const auto& [usual, other] : renamings) {
    if (const size_t at = name.find(usual); at != std::string::npos) {
      names.push_back(std::string(name).replace(at, usual.size(), other));
    }
  }
  if (body.empty() || !name.starts_with(body)) return names;
  for (size_t i = 0, count = names.size(); i < count; ++i) names.push_back(names[i].substr(body.size()));
  return names;
}

std::optional<std::string> TensorNames::twin_of(const std::string& name) const {
  if (!tied) return std::nullopt;
  if (name == embedding + ".weight") return head + ".weight";
  for (const auto& [kept, twin] : tied_biases) {
    if (name == kept) return twin;
  }
  return std::nullopt;
}

std::optional<FusedExpert> TensorNames::fused_expert_of(const TensorInfo& tensor) const {
  constexpr std::string_view kExperts = ".experts.";
  const std::string& name = tensor.name;
  const size_t at = name.find(kExperts);
  if (at == std::string::npos || tensor.shape.size() != 2) return std::nullopt;
  const std::string layer = name.substr(0, at + kExperts.size());
  const int64_t expert = std::stoll(name.substr(layer.size()));
  const int64_t elements = element_count(tensor.shape);
  const auto is = [&](const std::string& projection) { return name.ends_with("." + projection + ".weight"); };
  if (is(experts.down)) return FusedExpert{layer + "down_proj", expert, tensor.shape, expert * elements};
  const int64_t matrix = 2 * expert + (is(experts.up) ? 1 : 0);
  return FusedExpert{layer + "gate_up_proj", expert, {2 * tensor.shape[0], tensor.shape[1]}, matrix * elements};
}

std::vector<std::string> TensorNames::token_tables() const {
  return tied ? std::vector{embedding} : std::vector{embedding, head};
}

}  // namespace spillway
