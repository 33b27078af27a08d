#include <algorithm>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/loss.h"

namespace spillway {
namespace {

// A row's probabilities are exp(logit - largest) / sum.
struct Exponentials {
  float largest = -INFINITY;
  float sum = 1;
};

template <class T>
Exponentials exponentials_of(const LogitShare& share, const T* x) {
  float largest = -INFINITY;
  for (int64_t i = 0; i < share.logits.cols; ++i) largest = std::max(largest, widen(x[i]));
  largest = share.capped(largest);
  double sum = 0;
  for (int64_t i = 0; i < share.logits.cols; ++i) sum += std::exp(share.capped(widen(x[i])) - largest);
  return {largest, static_cast<float>(sum)};
}

template <class T>
void replace_by_gradient(const LogitShare& share, T* x, int32_t label, Exponentials all, float weight) {
  if (label < 0) {
    std::fill_n(x, share.logits.cols, T{});
    return;
  }
  for (int64_t i = 0; i < share.logits.cols; ++i) {
    const float logit = share.capped(widen(x[i]));
    const float target = i + share.first == label ? 1 : 0;
    x[i] = narrow<T>((std::exp(logit - all.largest) / all.sum - target) * weight * share.slope_at(logit));
  }
}

class CpuLossKernels final : public LossKernels {
 public:
  void cross_entropy(const LogitShare& all, LossWeights weights, float* losses) override {
    for_each_row(all.logits, [&]<class T>(T, int64_t row) {
      T* x = all.logits.row<T>(row);
      const int64_t token = all.token(row);
      const int32_t label = all.labels[token];
      const Exponentials whole = exponentials_of(all, x);
      losses[token] = label < 0 ? 0 : std::log(whole.sum) + (whole.largest - all.capped(widen(x[label])));
      replace_by_gradient(all, x, label, whole, weights.of(token));
    });
  }

  void summarize_logits(const LogitShare& share, LogitSummary* out) override {
    for_each_row(share.logits, [&]<class T>(T, int64_t row) {
      const T* x = share.logits.row<T>(row);
      const Exponentials mine = exponentials_of(share, x);
      const int64_t label = share.labels[share.token(row)] - share.first;
      out[row] = {mine.largest + std::log(mine.sum),
                  label >= 0 && label < share.logits.cols ? share.capped(widen(x[label])) : 0};
    });
  }

  void split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks, LossWeights weights,
                           float* losses) override {
    for_each_row(share.logits, [&]<class T>(T, int64_t row) {
      const LogitSummary whole = join_summaries(summaries + row, ranks, share.logits.rows);
      const int64_t token = share.token(row);
      losses[token] = share.labels[token] < 0 ? 0 : whole.log_sum - whole.target;
      replace_by_gradient(share, share.logits.row<T>(row), share.labels[token], {whole.log_sum}, weights.of(token));
    });
  }
};

}  // namespace

std::unique_ptr<LossKernels> LossKernels::on_cpu() { return std::make_unique<CpuLossKernels>(); }

}  // namespace spillway
