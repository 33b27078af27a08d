#include "models/hf/spellings.h"

#include <string_view>
#include <utility>

namespace spillway {
namespace {

using Pair = std::pair<std::string_view, std::string_view>;

constexpr std::string_view kBodyPrefixes[] = {"model.", "transformer.", "bert."};

constexpr Pair kRenamings[] = {
    {"LayerNorm.weight", "LayerNorm.gamma"}, {"LayerNorm.bias", "LayerNorm.beta"}, {".block_sparse_moe.", ".mlp."}};

constexpr Pair kTwins[] = {{"model.embed_tokens.weight", "lm_head.weight"},
                           {"transformer.wte.weight", "lm_head.weight"},
                           {"bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"},
                           {"cls.predictions.bias", "cls.predictions.decoder.bias"}};

}  // namespace

std::vector<std::string> spellings_of(const std::string& name) {
  std::vector<std::string> names = {name};
  for (const auto& [usual, other] : kRenamings) {
    if (const size_t at = name.find(usual); at != std::string::npos) {
      names.push_back(std::string(name).replace(at, usual.size(), other));
    }
  }
  // A model that was saved without its head has no prefix.
  for (const std::string_view prefix : kBodyPrefixes) {
    if (!name.starts_with(prefix)) continue;
    for (size_t i = 0, count = names.size(); i < count; ++i) names.push_back(names[i].substr(prefix.size()));
  }
  return names;
}

std::optional<std::string> tied_twin_of(const std::string& name) {
  for (const auto& [kept, twin] : kTwins) {
    if (name == kept) return std::string(twin);
  }
  return std::nullopt;
}

std::optional<FusedExpert> fused_expert_of(const TensorInfo& tensor) {
  constexpr std::string_view kExperts = ".experts.";
  const std::string& name = tensor.name;
  const size_t at = name.find(kExperts);
  if (at == std::string::npos || tensor.shape.size() != 2) return std::nullopt;
  const std::string layer = name.substr(0, at + kExperts.size());
  const int64_t expert = std::stoll(name.substr(layer.size()));
  const int64_t elements = element_count(tensor.shape);
  if (name.ends_with(".w2.weight") || name.ends_with(".down_proj.weight")) {
    return FusedExpert{layer + "down_proj", expert, tensor.shape, expert * elements};
  }
  const bool up = name.ends_with(".w3.weight") || name.ends_with(".up_proj.weight");
  return FusedExpert{
      layer + "gate_up_proj", expert, {2 * tensor.shape[0], tensor.shape[1]}, (2 * expert + (up ? 1 : 0)) * elements};
}

}  // namespace spillway
