#include <algorithm>
#include <cmath>

#include "runtime/cpu/normaliser.h"
#include "runtime/cpu/rows.h"
#include "runtime/kernels/loss.h"

namespace spillway {
namespace {

class CpuLossKernels final : public LossKernels {
 public:
  void cross_entropy(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) override {
    for_each_row(logits, [&]<class T>(T, int64_t row) {
      T* x = logits.row<T>(row);
      const int32_t label = labels[row];
      if (label < 0) {
        losses[row] = 0;
        std::fill_n(x, logits.cols, T{});
        return;
      }
      const float scale = weights.of(row);
      const Normaliser all = normaliser(x, logits.cols);
      losses[row] = std::log(all.sum) + (all.largest - widen(x[label]));
      for (int64_t i = 0; i < logits.cols; ++i) {
        x[i] = narrow<T>((all.probability(widen(x[i])) - (i == label ? 1.0F : 0.0F)) * scale);
      }
    });
  }

  void summarize_logits(const LogitShare& share, LogitSummary* out) override {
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

  void split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks, LossWeights weights,
                           float* losses) override {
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
};

}  // namespace

std::unique_ptr<LossKernels> LossKernels::on_cpu() { return std::make_unique<CpuLossKernels>(); }

}  // namespace spillway
