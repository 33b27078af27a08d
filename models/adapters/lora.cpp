#include "models/adapters/lora.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "runtime/base/error.h"
#include "runtime/base/random.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

bool names(const std::string& glob, const std::string& projection) {
  const auto matches = [](const std::string& pattern, const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return matches(glob, projection) || matches("*." + glob, projection) || matches(glob, projection + ".weight");
}

std::string projection_of(const TensorInfo& a) {
  return a.name.substr(0, a.name.size() - std::string_view(kLoraA).size());
}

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

class MergedAdapters final : public TensorSource {
 public:
  MergedAdapters(const TensorSource& trained, const std::vector<TensorInfo>& tensors, const Lora& lora)
      : trained_(trained), lora_(lora) {
    for (const TensorInfo& tensor : tensors) {
      if (tensor.name.ends_with(kLoraA)) a_of_[projection_of(tensor) + ".weight"] = tensor;
      if (const auto table = table_changed_by(tensor.name)) changes_of_[*table + ".weight"] = tensor;
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    trained_.read(name, first, out);
    if (const auto found = a_of_.find(name); found != a_of_.end() && !out.empty()) add(found->second, first, out);
    if (const auto found = changes_of_.find(name); found != changes_of_.end()) add_rows(found->second, first, out);
  }

 private:
  // Adding zero would turn -0 into 0, and a weight that did not change keeps its bits.
  static void add_change(float& weight, float change) { weight = change == 0 ? weight : weight + change; }

  void add_rows(const TensorInfo& changes, int64_t first, std::span<float> out) const {
    const int64_t cols = changes.shape[1];
    std::vector<float> row;
    for (int64_t index = 0; index < std::ssize(lora_.tokens); ++index) {
      const int64_t start = lora_.tokens[index] * cols;
      const int64_t begin = std::max(start, first);
      const int64_t end = std::min(start + cols, first + std::ssize(out));
      if (begin >= end) continue;
      row.resize(end - begin);
      trained_.read(changes.name, index * cols + begin - start, row);
      for (int64_t at = begin; at < end; ++at) add_change(out[at - first], row[at - begin]);
    }
  }

  void add(const TensorInfo& a_tensor, int64_t first, std::span<float> out) const {
    const int64_t rank = a_tensor.shape[0];
    const int64_t cols = a_tensor.shape[1];
    const int64_t end = first + std::ssize(out);
    const int64_t first_row = first / cols;
    const int64_t rows = (end - 1) / cols + 1 - first_row;
    std::vector<float> a(rank * cols);
    std::vector<float> b(rows * rank);
    trained_.read(a_tensor.name, 0, a);
    trained_.read(projection_of(a_tensor) + kLoraB, first_row * rank, b);
    const auto scale = static_cast<float>(lora_.alpha / static_cast<double>(rank));
    parallel_blocks(rows, 8, [&](int64_t begin_row, int64_t end_row) {
      for (int64_t row = begin_row; row < end_row; ++row) {
        std::vector<float> sums(cols);
        for (int64_t k = 0; k < rank; ++k) {
          const float factor = b[row * rank + k];
          for (int64_t col = 0; col < cols; ++col) sums[col] += factor * a[k * cols + col];
        }
        const int64_t start = (first_row + row) * cols;
        for (int64_t index = std::max(start, first); index < std::min(start + cols, end); ++index) {
          add_change(out[index - first], scale * sums[index - start]);
        }
      }
    });
  }

  const TensorSource& trained_;
  Lora lora_;
  std::unordered_map<std::string, TensorInfo> a_of_;  // Both by the name of the weight that they adapt.
  std::unordered_map<std::string, TensorInfo> changes_of_;
};

}  // namespace

bool Lora::adapts(const std::string& projection) const {
  return rank > 0 &&
         (targets.empty() || std::ranges::any_of(targets, [&](const auto& glob) { return names(glob, projection); }));
}

void Lora::check_targets(const std::vector<TensorInfo>& tensors) const {
  const std::vector<std::string> adapted = adapted_projections(tensors);
  for (const std::string& glob : targets) {
    if (std::ranges::any_of(adapted, [&](const auto& projection) { return names(glob, projection); })) continue;
    refuse("--lora-target '{}' matches no projection of the attention or a dense MLP; try q_proj or '*.mlp.*'", glob);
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

std::vector<std::string> adapted_projections(const std::vector<TensorInfo>& tensors) {
  std::vector<std::string> projections;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.name.ends_with(kLoraA)) projections.push_back(projection_of(tensor));
  }
  return projections;
}

std::unique_ptr<TensorSource> with_new_adapters(std::shared_ptr<const TensorSource> base,
                                                const std::vector<TensorInfo>& tensors, uint64_t seed) {
  return std::make_unique<NewAdapters>(std::move(base), tensors, seed);
}

std::unique_ptr<TensorSource> with_adapters_merged(const TensorSource& trained, const std::vector<TensorInfo>& tensors,
                                                   const Lora& lora) {
  return std::make_unique<MergedAdapters>(trained, tensors, lora);
}

}  // namespace spillway
