#include "optim/session/micro_batch_inputs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "placement/step/pass.h"
#include "runtime/base/error.h"

namespace spillway {

BatchCounts count_batch(std::span<const Sequence> sequences, const Extent& most, int64_t vocabulary, bool masked_lm) {
  BatchCounts counts;
  for (const Sequence& sequence : sequences) {
    int64_t length = 0;
    for (const Row& row : sequence) {
      if (row.ids.size() != row.labels.size())
        refuse("a row has {} ids but {} labels", row.ids.size(), row.labels.size());
      if (!row.weights.empty() && row.weights.size() != row.ids.size())
        refuse("a row has {} ids but {} weights", row.ids.size(), row.weights.size());
      for (size_t i = 0; i < row.ids.size(); ++i) {
        const bool is_target = (masked_lm || row.shifted || i > 0) && row.labels[i] != kIgnoredLabel;
        for (const int32_t token : {row.ids[i], is_target ? row.labels[i] : 0}) {
          if (token < 0 || token >= vocabulary) refuse("token {} is outside the vocabulary of {}", token, vocabulary);
        }
        const float weight = row.weights.empty() ? 1 : row.weights[i];
        if (!std::isfinite(weight)) refuse("a token has the weight {}; give finite ones", weight);
        counts.targets += is_target ? 1 : 0;
        counts.weight += is_target ? std::abs(weight) : 0;
      }
      length += std::ssize(row.ids);
    }
    if (length > most.tokens) refuse("a sequence has {} tokens, more than the planned {}", length, most.tokens);
    for (const Row& row : sequence) {
      if (std::ssize(row.ids) > most.longest_row)
        refuse("a row has {} tokens, more than the planned {}", row.ids.size(), most.longest_row);
    }
    counts.tokens += length;
  }
  return counts;
}

MicroBatchInputs::MicroBatchInputs(const Extent& extent, bool masked_lm, int64_t token_multiple)
    : stride_(input_stride(extent) / 4),
      token_multiple_(token_multiple),
      words_(kInputs * stride_),
      masked_lm_(masked_lm) {}

void MicroBatchInputs::fill(std::span<const Sequence> sequences) {
  int32_t* ids = array(Input::kIds);
  int32_t* starts = array(Input::kRowStarts);
  rows_ = 0;
  const auto append = [&](const Row& row) {
    const int32_t first = starts[rows_];
    const int32_t end = starts[++rows_] = first + static_cast<int32_t>(row.ids.size());
    std::ranges::copy(row.ids, ids + first);
    std::iota(array(Input::kPositions) + first, array(Input::kPositions) + end, 0);
    array(Input::kLabels)[end - 1] = kIgnoredLabel;
    const size_t shift = masked_lm_ || row.shifted ? 0 : 1;
    std::ranges::copy(row.labels.subspan(shift), array(Input::kLabels) + first);
    std::fill(array(Input::kWeights) + first, array(Input::kWeights) + end, std::bit_cast<int32_t>(1.0F));
    if (row.weights.empty()) return;
    std::ranges::transform(row.weights.subspan(shift), array(Input::kWeights) + first,
                           [](float weight) { return std::bit_cast<int32_t>(weight); });
  };
  for (const Sequence& sequence : sequences) {
    for (const Row& row : sequence) {
      if (!row.ids.empty()) append(row);
    }
  }
  real_tokens_ = tokens();
  for (const int32_t filler = 0; rows_ == 0 || tokens() % token_multiple_ != 0;)
    append({{&filler, 1}, {&kIgnoredLabel, 1}});
  targets_ = 0;
  for (int32_t token = 0; token < tokens(); ++token) {
    if (array(Input::kLabels)[token] != kIgnoredLabel) array(Input::kTargets)[targets_++] = token;
  }
  int32_t* order = array(Input::kOrder);
  std::iota(order, order + tokens(), 0);
  std::sort(order, order + tokens(), [&](int32_t a, int32_t b) { return std::pair(ids[a], a) < std::pair(ids[b], b); });
}

std::span<const int32_t> MicroBatchInputs::row_starts() const {
  return {words_.data() + static_cast<int>(Input::kRowStarts) * stride_, rows_ + 1};
}

}  // namespace spillway
