#include <cmath>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/rows.h"

namespace spillway {

void CpuKernels::localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) {
  for (int64_t i = 0; i < tokens; ++i) out[i] = ids[i] >= first && ids[i] - first < count ? ids[i] - first : -1;
}

void CpuKernels::summarize_logits(const LogitShare& share, LogitSummary* out) {
  for_each_row(share.logits, [&]<class T>(T, int64_t row) {
    const T* x = share.logits.row<T>(row);
    float largest = -INFINITY;
    for (int64_t i = 0; i < share.logits.cols; ++i) largest = std::max(largest, widen(x[i]));
    double sum = 0;
    for (int64_t i = 0; i < share.logits.cols; ++i) sum += std::exp(widen(x[i]) - largest);
    const int64_t label = share.labels[row] - share.first;
    out[row] = {largest + static_cast<float>(std::log(sum)),
                label >= 0 && label < share.logits.cols ? widen(x[label]) : 0};
  });
}

void CpuKernels::split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks,
                                     LossWeights weights, float* losses) {
  for_each_row(share.logits, [&]<class T>(T, int64_t row) {
    const LogitSummary whole = join_summaries(summaries + row, ranks, share.logits.rows);
    const bool ignored = share.labels[row] < 0;
    losses[row] = ignored ? 0 : whole.log_sum - whole.target;
    const float scale = weights.of(row);
    T* x = share.logits.row<T>(row);
    for (int64_t i = 0; i < share.logits.cols; ++i) {
      const float target = i + share.first == share.labels[row] ? 1 : 0;
      x[i] = narrow<T>(ignored ? 0 : (std::exp(widen(x[i]) - whole.log_sum) - target) * scale);
    }
  });
}

}  // namespace spillway
