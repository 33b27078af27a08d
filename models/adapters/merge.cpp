#include "models/adapters/merge.h"

#include <algorithm>
#include <unordered_map>

#include "models/adapters/targets.h"
#include "runtime/base/error.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

class OverBase final : public TensorSource {
 public:
  OverBase(const TensorSource& adapter, const TensorSource& base, Lora lora)
      : adapter_(adapter), base_(base), lora_(std::move(lora)) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    (lora_.owns(name) ? adapter_ : base_).read(name, first, out);
  }

 private:
  const TensorSource& adapter_;
  const TensorSource& base_;
  Lora lora_;
};

// What an adapter adds to one weight.
struct Term {
  AdapterPair pair;
  float scale = 0;
  int64_t first_output = 0;  // The weight's, among B's rows.
};

class MergedAdapters final : public TensorSource {
 public:
  MergedAdapters(const TensorSource& trained, const std::vector<TensorInfo>& tensors, const Lora& lora,
                 const ModelConfig& model)
      : trained_(trained), tokens_(lora.tokens), transposed_(model.transposed_projections) {
    for (const AdapterPair& pair : adapter_pairs(tensors)) {
      const std::optional<LowRank> adapter = lora.adapter_of(pair.projection);
      if (!adapter) fail("{} has an adapter, but is not among the targets", pair.projection);
      terms_[pair.stem + ".weight"] = {pair, adapter->scale};
      if (pair.expert < 0) continue;
      // Most families store an expert's gate and up apart, and some have names of their own.
      const std::string expert = pair.stem.substr(0, pair.stem.rfind('.') + 1);
      const ExpertNames& names = model.names.experts;
      const bool down = pair.projection.ends_with(kExpertsDown);
      terms_.insert({expert + (down ? names.down : names.gate) + ".weight", {pair, adapter->scale}});
      if (!down) terms_.insert({expert + names.up + ".weight", {pair, adapter->scale, pair.outputs / 2}});
    }
    for (const TensorInfo& tensor : tensors) {
      if (const auto table = table_changed_by(tensor.name)) changes_of_[*table + ".weight"] = tensor;
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    trained_.read(name, first, out);
    if (const auto found = terms_.find(name); found != terms_.end() && !out.empty()) add(found->second, first, out);
    if (const auto found = changes_of_.find(name); found != changes_of_.end()) add_rows(found->second, first, out);
  }

 private:
  // Adding zero would turn -0 into 0, and a weight that did not change keeps its bits.
  static void add_change(float& weight, float change) { weight = change == 0 ? weight : weight + change; }

  void add_rows(const TensorInfo& changes, int64_t first, std::span<float> out) const {
    const int64_t cols = changes.shape[1];
    std::vector<float> row;
    for (int64_t index = 0; index < std::ssize(tokens_); ++index) {
      const int64_t start = tokens_[index] * cols;
      const int64_t begin = std::max(start, first);
      const int64_t end = std::min(start + cols, first + std::ssize(out));
      if (begin >= end) continue;
      row.resize(end - begin);
      trained_.read(changes.name, index * cols + begin - start, row);
      for (int64_t at = begin; at < end; ++at) add_change(out[at - first], row[at - begin]);
    }
  }

  std::vector<float> rows_of(const std::string& tensor, int64_t first_row, int64_t rows, int64_t cols) const {
    std::vector<float> values(rows * cols);
    trained_.read(tensor, first_row * cols, values);
    return values;
  }

  static std::vector<float> transpose(const std::vector<float>& matrix, int64_t cols) {
    std::vector<float> turned(matrix.size());
    const int64_t rows = std::ssize(matrix) / cols;
    for (int64_t at = 0; at < std::ssize(matrix); ++at) turned[at % cols * rows + at / cols] = matrix[at];
    return turned;
  }

  // The change is left * right: B * A or, for a weight that is stored inputs x outputs, their transposes in turn.
  void add(const Term& term, int64_t first, std::span<float> out) const {
    const AdapterPair& pair = term.pair;
    const int64_t rank = pair.rank;
    const int64_t cols = transposed_ ? pair.outputs : pair.inputs;
    const int64_t end = first + std::ssize(out);
    const int64_t first_row = first / cols;
    const int64_t rows = (end - 1) / cols + 1 - first_row;
    std::vector<float> left;
    std::vector<float> right = rows_of(pair.stem + kLoraA, 0, rank, pair.inputs);
    if (transposed_) {
      left = transpose(right, pair.inputs);
      left.erase(left.begin(), left.begin() + first_row * rank);
      right = transpose(rows_of(pair.stem + kLoraB, 0, pair.outputs, rank), rank);
    } else {
      left = rows_of(pair.stem + kLoraB, term.first_output + first_row, rows, rank);
    }
    parallel_blocks(rows, 8, [&](int64_t begin_row, int64_t end_row) {
      for (int64_t row = begin_row; row < end_row; ++row) {
        std::vector<float> sums(cols);
        for (int64_t k = 0; k < rank; ++k) {
          const float factor = left[row * rank + k];
          for (int64_t col = 0; col < cols; ++col) sums[col] += factor * right[k * cols + col];
        }
        const int64_t start = (first_row + row) * cols;
        for (int64_t index = std::max(start, first); index < std::min(start + cols, end); ++index) {
          add_change(out[index - first], term.scale * sums[index - start]);
        }
      }
    });
  }

  const TensorSource& trained_;
  std::vector<int32_t> tokens_;
  bool transposed_;
  std::unordered_map<std::string, Term> terms_;  // Both by the name of the weight that they change.
  std::unordered_map<std::string, TensorInfo> changes_of_;
};

}  // namespace

std::unique_ptr<TensorSource> over_base(const TensorSource& adapter, const TensorSource& base, const Lora& lora) {
  return std::make_unique<OverBase>(adapter, base, lora);
}

std::unique_ptr<TensorSource> with_adapters_merged(const TensorSource& trained, const std::vector<TensorInfo>& tensors,
                                                   const Lora& lora, const ModelConfig& model) {
  return std::make_unique<MergedAdapters>(trained, tensors, lora, model);
}

}  // namespace spillway
