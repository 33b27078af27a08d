#include "models/hf/tensor_names.h"

#include <charconv>
#include <string_view>

namespace spillway {

std::vector<std::string> TensorNames::spellings_of(const std::string& name) const {
  std::vector<std::string> names = {name};
  for (const auto& [usual, other] : renamings) {
    if (const size_t at = name.find(usual); at != std::string::npos) {
      names.push_back(std::string(name).replace(at, usual.size(), other));
    }
  }
  for (size_t i = 0, count = names.size(); i < count && !body.empty(); ++i) {
    if (names[i].starts_with(body)) names.push_back(names[i].substr(body.size()));
  }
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
  constexpr const char* kGateUp = "gate_up_proj";
  const std::string& name = tensor.name;
  const size_t at = name.find(kExperts);
  if (at == std::string::npos || tensor.shape.size() != 2) return std::nullopt;
  const std::string layer = name.substr(0, at + kExperts.size());
  int64_t expert = 0;
  const auto [rest, error] = std::from_chars(name.data() + layer.size(), name.data() + name.size(), expert);
  if (error != std::errc()) return std::nullopt;
  const int64_t elements = element_count(tensor.shape);
  const auto is = [rest = std::string_view(rest)](const std::string& projection) {
    return rest == "." + projection + ".weight";
  };
  if (is(experts.down) || is(kGateUp)) {
    return FusedExpert{layer + (is(kGateUp) ? kGateUp : "down_proj"), expert, tensor.shape, expert * elements,
                       experts.transposed};
  }
  if (!is(experts.gate) && !is(experts.up)) return std::nullopt;
  const int64_t matrix = 2 * expert + (is(experts.up) ? 1 : 0);
  return FusedExpert{layer + kGateUp, expert, {2 * tensor.shape[0], tensor.shape[1]}, matrix * elements};
}

std::vector<std::string> TensorNames::token_tables() const {
  std::vector<std::string> tables = tied ? std::vector{embedding} : std::vector{embedding, head};
  tables.insert(tables.end(), other_token_tables.begin(), other_token_tables.end());
  return tables;
}

}  // namespace spillway
