#include "models/adapters/lora.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_map>

#include "models/adapters/targets.h"
#include "runtime/base/error.h"
#include "runtime/base/option.h"
#include "runtime/base/random.h"

namespace spillway {
namespace {

struct Target {
  std::string glob;
  std::optional<int64_t> rank;
  std::optional<double> alpha;

  explicit Target(const std::string& text) : glob(text.substr(0, text.find('='))) {
    if (glob == text) return;
    const std::string own = text.substr(glob.size() + 1);
    const size_t colon = own.find(':');
    try {
      option::integer("", rank, 1, 4096, "").read(own.substr(0, colon));
      if (colon != std::string::npos) option::number("", alpha, 1e-6, 1e6, "").read(own.substr(colon + 1));
    } catch (const Refusal& refusal) {
      refuse("--lora-target '{}': {}; write NAME, NAME=RANK or NAME=RANK:ALPHA", text, refusal.what());
    }
  }

  // Routers and routed experts have to be named, so that 'mlp.*' and down_proj mean the same in every family.
  bool names(const std::string& projection) const {
    const ProjectionKind kind = kind_of(projection);
    if (glob == kAllLinear) return kind == ProjectionKind::kLayer || kind == ProjectionKind::kOtherLinear;
    const size_t last = projection.rfind('.');
    if (kind == ProjectionKind::kExperts) {
      if (glob.find("experts") == std::string::npos) return false;
      if (names_module(glob, projection.substr(0, last))) return true;
    }
    if (kind == ProjectionKind::kRouter) {
      const std::string own = projection.substr(last + 1);
      if (!glob.ends_with(own) && !glob.ends_with(own + ".weight")) return false;
    }
    return names_module(glob, projection) || fnmatch(glob.c_str(), (projection + ".weight").c_str(), 0) == 0;
  }
};

class NewAdapters final : public TensorSource {
 public:
  NewAdapters(std::shared_ptr<const TensorSource> base, const std::vector<TensorInfo>& tensors, uint64_t seed)
      : base_(std::move(base)), seed_(seed) {
    for (const TensorInfo& tensor : tensors) {
      if (tensor.name.ends_with(kLoraA)) bounds_[tensor.name] = 1 / std::sqrt(static_cast<float>(tensor.shape[1]));
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    if (!is_adapter(name)) return base_->read(name, first, out);
    std::ranges::fill(out, 0.0F);
    if (!name.ends_with(kLoraA)) return;
    RandomKey key{seed_};
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    const float bound = bounds_.at(name);
    for (float& value : out) value = bound * (static_cast<float>(key.with(first++).value >> 40) * 0x1p-23F - 1);
  }

 private:
  std::shared_ptr<const TensorSource> base_;
  uint64_t seed_;
  std::unordered_map<std::string, float> bounds_;
};

}  // namespace

// Among targets that give a rank the longest counts, so that their order does not.
std::optional<LowRank> Lora::adapter_of(const std::string& projection) const {
  if (rank == 0 || whole_module_of(projection + ".weight")) return std::nullopt;
  bool named = targets.empty() && kind_of(projection) == ProjectionKind::kLayer;
  LowRank adapter{rank, alpha};
  std::pair<size_t, std::string> longest;
  for (const std::string& text : targets) {
    const Target target(text);
    if (!target.names(projection)) continue;
    named = true;
    if (!target.rank || std::pair(target.glob.size(), text) < longest) continue;
    longest = {target.glob.size(), text};
    adapter = {*target.rank, target.alpha.value_or(alpha)};
  }
  if (!named) return std::nullopt;
  const auto divisor = static_cast<double>(adapter.rank);
  adapter.scale = static_cast<float>(adapter.alpha / (rank_stabilised ? std::sqrt(divisor) : divisor));
  return adapter;
}

std::optional<std::string> Lora::whole_module_of(const std::string& tensor) const {
  if (whole_modules.empty() || is_adapter(tensor)) return std::nullopt;
  for (size_t end = tensor.find('.'); end != std::string::npos; end = tensor.find('.', end + 1)) {
    std::string module = tensor.substr(0, end);
    if (std::ranges::any_of(whole_modules, [&](const auto& glob) { return names_module(glob, module); })) return module;
  }
  return std::nullopt;
}

bool Lora::changes_rows_of(const std::string& table) const {
  return !tokens.empty() && (only_table.empty() || table == only_table) && !whole_module_of(table + ".weight");
}

bool Lora::owns(const std::string& tensor) const { return is_adapter(tensor) || whole_module_of(tensor); }

void Lora::check(const std::vector<TensorInfo>& tensors) const {
  if (rank == 0) return;
  std::set<std::string> adapted;
  for (const AdapterPair& pair : adapter_pairs(tensors)) adapted.insert(pair.projection);
  for (const std::string& text : targets) {
    const Target target(text);
    if (std::ranges::any_of(adapted, [&](const auto& projection) { return target.names(projection); })) continue;
    refuse(
        "--lora-target '{}' matches no projection that can take an adapter; try all-linear, q_proj, '*.mlp.*' or, for "
        "routed experts, experts. The embedding and the head are trained by --lora-modules-to-save",
        text);
  }
  if (adapted.empty()) refuse("no projection is left for an adapter; name fewer --lora-modules-to-save");
  for (const std::string& projection : adapted) {
    if (dropout == 0 || kind_of(projection) < ProjectionKind::kRouter) continue;
    refuse("as in PEFT, adapters on experts and routers, such as {}, take no dropout; give --lora-dropout 0",
           projection);
  }
  for (const std::string& glob : whole_modules) {
    const Lora alone{.whole_modules = {glob}};
    bool found = false;
    for (const TensorInfo& tensor : tensors) {
      if (!alone.whole_module_of(tensor.name)) continue;
      found = true;
      if (kind_of(tensor.name) != ProjectionKind::kExperts) continue;
      refuse(
          "--lora-modules-to-save '{}' takes in routed experts, which cannot be saved whole; adapt them with "
          "--lora-target experts",
          glob);
    }
    if (!found) refuse("--lora-modules-to-save '{}' matches no module; try lm_head, embed_tokens or '*norm'", glob);
  }
}

bool is_adapter(std::string_view tensor) {
  return tensor.ends_with(kLoraA) || tensor.ends_with(kLoraB) || tensor.ends_with(kTokenChanges);
}

std::optional<std::string> table_changed_by(std::string_view tensor) {
  if (!tensor.ends_with(kTokenChanges)) return std::nullopt;
  return std::string(tensor.substr(0, tensor.size() - std::string_view(kTokenChanges).size()));
}

std::vector<TensorInfo> without_adapters(std::vector<TensorInfo> tensors) {
  std::erase_if(tensors, [](const TensorInfo& tensor) { return is_adapter(tensor.name); });
  return tensors;
}

std::unique_ptr<TensorSource> with_new_adapters(std::shared_ptr<const TensorSource> base,
                                                const std::vector<TensorInfo>& tensors, uint64_t seed) {
  return std::make_unique<NewAdapters>(std::move(base), tensors, seed);
}

}  // namespace spillway
