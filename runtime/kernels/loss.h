#pragma once

#include <cmath>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// What the gradient of each token's loss is multiplied by.
struct LossWeights {
  float scale = 1;
  const float* of_tokens = nullptr;  // Null is all 1.

  SPILLWAY_INLINE float of(int64_t token) const { return of_tokens != nullptr ? scale * of_tokens[token] : scale; }
};

// Logits of some of the tokens: all columns, or one rank's where tensor parallelism splits the vocabulary.
struct LogitShare {
  Matrix logits;
  const int32_t* labels = nullptr;  // Like weights and losses, by token.
  int32_t first = 0;                // The id of the first column.
  const int32_t* tokens = nullptr;  // Each row's. Null is 0, 1, 2 and so on.
  float cap = 0;                    // If not 0, a logit x counts as cap * tanh(x / cap).

  SPILLWAY_INLINE int64_t token(int64_t row) const { return tokens != nullptr ? tokens[row] : row; }
  SPILLWAY_INLINE float capped(float x) const { return cap == 0 ? x : cap * tanhf(x / cap); }
  SPILLWAY_INLINE float slope_at(float capped) const { return cap == 0 ? 1 : 1 - capped * capped * (1 / (cap * cap)); }
};

// All that other ranks need to know of a row of logits.
struct LogitSummary {
  float log_sum = 0;  // Of their exponentials.
  float target = 0;   // The label's logit, or 0 if another rank has it.
};

SPILLWAY_INLINE LogitSummary join_summaries(const LogitSummary* first, int ranks, int64_t stride) {
  float largest = first->log_sum;
  for (int rank = 1; rank < ranks; ++rank) largest = fmaxf(largest, first[rank * stride].log_sum);
  float sum = 0;
  float target = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    sum += expf(first[rank * stride].log_sum - largest);
    target += first[rank * stride].target;
  }
  return {largest + logf(sum), target};
}

class LossKernels : public KernelFamily {
 public:
  static std::unique_ptr<LossKernels> on_cpu();
  static std::unique_ptr<LossKernels> on_cuda(const KernelContext& context);

  // Writes each row's loss, and replaces the logits by their weighted gradient. A negative label gives zeros.
  virtual void cross_entropy(const LogitShare& all, LossWeights weights, float* losses) = 0;
  virtual void summarize_logits(const LogitShare& share, LogitSummary* out) = 0;
  // As cross_entropy, given each rank's summaries, one rank after the other.
  virtual void split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks,
                                   LossWeights weights, float* losses) = 0;
};

}  // namespace spillway
