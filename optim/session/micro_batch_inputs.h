#pragma once

#include <bit>
#include <span>
#include <vector>

#include "runtime/base/row.h"
#include "runtime/graph/graph.h"

namespace spillway {

struct BatchCounts {
  int64_t tokens = 0;
  int64_t targets = 0;
  double weight = 0;  // The sum of the magnitudes of the targets' weights.
};

// Refuses a sequence or a row that is too long, ids or labels that the model does not have, and weights that are not
// finite. `most` is the extent of one sequence.
BatchCounts count_batch(std::span<const Sequence> sequences, const Extent& most, int64_t vocabulary,
                        bool masked_lm = false);

// A micro-batch's rows laid end to end with no padding, as the bytes of a program's input buffer.
class MicroBatchInputs {
 public:
  // Labels move one token back, unless they are shifted already or the model is a masked one.
  explicit MicroBatchInputs(const Extent& extent, bool masked_lm = false, int64_t token_multiple = 1);

  // Rows of one token, which is no target and adds exactly zero, fill it up to a multiple that is not 0.
  void fill(std::span<const Sequence> sequences);

  float weight(int64_t token) const {
    return std::bit_cast<float>(words_[static_cast<int>(Input::kWeights) * stride_ + token]);
  }
  int64_t real_tokens() const { return real_tokens_; }
  int64_t targets() const { return targets_; }
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(words_)); }
  int64_t tokens() const { return row_starts().back(); }
  std::span<const int32_t> row_starts() const;

 private:
  int32_t* array(Input input) { return words_.data() + static_cast<int>(input) * stride_; }

  int64_t stride_;
  int64_t token_multiple_;
  std::vector<int32_t> words_;
  bool masked_lm_;
  size_t rows_ = 0;
  int64_t real_tokens_ = 0;
  int64_t targets_ = 0;
};

}  // namespace spillway
