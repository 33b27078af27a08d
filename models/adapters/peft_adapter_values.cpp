#include <algorithm>
#include <cmath>
#include <mutex>

#include "models/adapters/peft_adapter.h"

namespace spillway {

class PeftAdapter::Source final : public TensorSource {
 public:
  Source(const PeftAdapter& adapter, const TensorSource& start, std::vector<int32_t> tokens)
      : adapter_(adapter), start_(start), tokens_(std::move(tokens)) {}

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    const auto found = adapter_.places_.find(name);
    if (found == adapter_.places_.end()) return start_.read(name, first, out);
    const Place& place = found->second;
    if (const std::optional<std::string> table = table_changed_by(name)) {
      read_changes(*table, place, first, out);
    } else if (place.experts > 1 && name.ends_with(kLoraB)) {
      const auto all = whole(*place.stored);
      for (int64_t at = 0; at < std::ssize(out); ++at) out[at] = (*all)[(first + at) * place.experts + place.expert];
    } else {
      adapter_.file_.read(*place.stored, place.expert * element_count(place.shape) + first, out);
    }
    if (std::ranges::all_of(out, [](float value) { return std::isfinite(value); })) return;
    adapter_.reject(place.stored->name, "is not finite; use an adapter from before its training diverged");
  }

 private:
  void read_changes(const std::string& table, const Place& place, int64_t first, std::span<float> out) const {
    const int64_t cols = place.shape[1];
    std::vector<float> base;
    for (int64_t done = 0; done < std::ssize(out); done += std::ssize(base)) {
      const int64_t col = (first + done) % cols;
      const int32_t token = tokens_.at((first + done) / cols);
      base.resize(std::min(cols - col, std::ssize(out) - done));
      const std::span<float> changes = out.subspan(done, base.size());
      const int64_t row = std::ranges::find(place.tokens, token) - place.tokens.begin();
      std::ranges::fill(changes, 0.0F);
      if (row == std::ssize(place.tokens)) continue;
      adapter_.file_.read(*place.stored, row * cols + col, changes);
      start_.read(table + ".weight", token * cols + col, base);
      for (size_t at = 0; at < base.size(); ++at) changes[at] -= base[at];
    }
  }

  // Each expert's B is spread over the whole tensor, and a layer's experts are read in turn.
  std::shared_ptr<const std::vector<float>> whole(const StoredTensor& stored) const {
    const std::scoped_lock lock(mutex_);
    if (kept_of_ != &stored) kept_ = std::make_shared<std::vector<float>>(adapter_.file_.read_all(stored.name));
    kept_of_ = &stored;
    return kept_;
  }

  const PeftAdapter& adapter_;
  const TensorSource& start_;
  std::vector<int32_t> tokens_;
  mutable std::mutex mutex_;
  mutable const StoredTensor* kept_of_ = nullptr;
  mutable std::shared_ptr<const std::vector<float>> kept_;
};

std::unique_ptr<TensorSource> PeftAdapter::over(const TensorSource& start, std::vector<int32_t> tokens) const {
  return std::make_unique<Source>(*this, start, std::move(tokens));
}

}  // namespace spillway
