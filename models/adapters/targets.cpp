#include "models/adapters/targets.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <set>
#include <unordered_map>

#include "runtime/base/error.h"

namespace spillway {

ProjectionKind kind_of(std::string_view projection) {
  const std::string parts = fmt::format(".{}.", projection);
  const auto has = [&](std::string_view part) { return parts.find(part) != std::string::npos; };
  if (has(".experts.")) return ProjectionKind::kExperts;
  if (parts.ends_with(".gate.") || parts.ends_with(".router.")) return ProjectionKind::kRouter;
  const bool in_layer = has("attn.") || has(".attention.") || has("mlp.") || has(".intermediate.") || has(".output.");
  return in_layer && !has(".router.") && !parts.ends_with("_gate.") ? ProjectionKind::kLayer
                                                                    : ProjectionKind::kOtherLinear;
}

std::vector<AdapterPair> adapter_pairs(const std::vector<TensorInfo>& tensors) {
  constexpr std::string_view kExperts = ".experts.";
  std::unordered_map<std::string_view, const Shape*> ups;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.name.ends_with(kLoraB)) ups[tensor.name] = &tensor.shape;
  }
  std::vector<AdapterPair> pairs;
  for (const auto& [name, shape] : tensors) {
    if (!name.ends_with(kLoraA)) continue;
    const std::string stem = name.substr(0, name.size() - std::string_view(kLoraA).size());
    const auto up = ups.find(stem + kLoraB);
    if (up == ups.end() || shape.size() != 2 || up->second->size() != 2 || (*up->second)[1] != shape[0]) {
      refuse("the adapter's {} has no lora_B that goes with it; save the adapter again", name);
    }
    AdapterPair& pair = pairs.emplace_back(AdapterPair{stem, stem, -1, shape[0], shape[1], (*up->second)[0]});
    if (const size_t at = stem.find(kExperts); at != std::string::npos) {
      const char* number = stem.data() + at + kExperts.size();
      const char* end = std::from_chars(number, stem.data() + stem.size(), pair.expert).ptr;
      if (end != number) pair.projection.erase(at + kExperts.size(), end - number + 1);
    }
  }
  return pairs;
}

std::string expert_stem(const std::string& projection, int64_t expert) {
  return std::string(projection).insert(projection.rfind('.'), fmt::format(".{}", expert));
}

bool names_module(const std::string& glob, const std::string& module) {
  return fnmatch(glob.c_str(), module.c_str(), 0) == 0 || fnmatch(("*." + glob).c_str(), module.c_str(), 0) == 0;
}

std::vector<std::string> split_lists(const std::vector<std::string>& lists) {
  std::set<std::string> words;
  for (const std::string& list : lists) {
    std::string word;
    bool in_brackets = false;  // Where a comma is one of a glob's letters.
    for (const char letter : list + " ") {
      in_brackets = letter == '[' || (in_brackets && letter != ']');
      if (std::isspace(static_cast<unsigned char>(letter)) == 0 && (letter != ',' || in_brackets)) {
        word += letter;
      } else if (!word.empty()) {
        words.insert(word);
        word.clear();
      }
    }
  }
  return {words.begin(), words.end()};
}

}  // namespace spillway
