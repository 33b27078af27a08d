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
  NewAdapters(std::unique_ptr<TensorSource> base, const std::vector<TensorInfo>& tensors, uint64_t seed)
      : base_(std::move(base)), seed_(seed) {
    for (const TensorInfo& tensor : tensors) {
      if (tensor.name.ends_with(kLoraA)) bounds_[tensor.name] = 1 / std::sqrt(static_cast<float>(tensor.shape[1]));
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    if (!is_adapter(name)) return base_->read(name, first, out);
    std::ranges::fill(out, 0.0F);
    if (name.ends_with(kLoraB)) return;
    RandomKey key{seed_};
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    const float bound = bounds_.at(name);
    for (float& value : out) value = bound * (static_cast<float>(key.with(first++).value >> 40) * 0x1p-23F - 1);
  }

 private:
  std::unique_ptr<TensorSource> base_;
  uint64_t seed_;
  std::unordered_map<std::string, float> bounds_;
};

class MergedAdapters final : public TensorSource {
 public:
  MergedAdapters(const TensorSource& trained, const std::vector<TensorInfo>& tensors, double alpha)
      : trained_(trained), alpha_(alpha) {
    for (const TensorInfo& tensor : tensors) {
      if (tensor.name.ends_with(kLoraA)) a_of_[projection_of(tensor) + ".weight"] = tensor;
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    trained_.read(name, first, out);
    if (const auto found = a_of_.find(name); found != a_of_.end() && !out.empty()) add(found->second, first, out);
  }

 private:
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
    const auto scale = static_cast<float>(alpha_ / static_cast<double>(rank));
    parallel_blocks(rows, 8, [&](int64_t begin_row, int64_t end_row) {
      for (int64_t row = begin_row; row < end_row; ++row) {
        std::vector<float> sums(cols);
        for (int64_t k = 0; k < rank; ++k) {
          const float factor = b[row * rank + k];
          for (int64_t col = 0; col < cols; ++col) sums[col] += factor * a[k * cols + col];
        }
        const int64_t start = (first_row + row) * cols;
        for (int64_t index = std::max(start, first); index < std::min(start + cols, end); ++index) {
          out[index - first] += scale * sums[index - start];
        }
      }
    });
  }

  const TensorSource& trained_;
  double alpha_;
  std::unordered_map<std::string, TensorInfo> a_of_;  // By the name of the weight that it adapts.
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

bool is_adapter(std::string_view tensor) { return tensor.ends_with(kLoraA) || tensor.ends_with(kLoraB); }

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

std::unique_ptr<TensorSource> with_new_adapters(std::unique_ptr<TensorSource> base,
                                                const std::vector<TensorInfo>& tensors, uint64_t seed) {
  return std::make_unique<NewAdapters>(std::move(base), tensors, seed);
}

std::unique_ptr<TensorSource> with_adapters_merged(const TensorSource& trained, const std::vector<TensorInfo>& tensors,
                                                   double alpha) {
  return std::make_unique<MergedAdapters>(trained, tensors, alpha);
}

}  // namespace spillway
