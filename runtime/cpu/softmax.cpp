#include <cmath>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/normaliser.h"
#include "runtime/cpu/rows.h"

namespace spillway {

void CpuKernels::cross_entropy(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) {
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

void CpuKernels::softmax(Matrix scores, const CausalBand& band, Matrix probabilities) {
  for_each_row(probabilities, [&]<class T>(T, int64_t row) {
    const float* x = scores.row<float>(row);
    const int64_t begin = band.begin(row);
    const int64_t end = band.end(row);
    const Normaliser seen = normaliser(x + begin, end - begin);
    for (int64_t i = 0; i < scores.cols; ++i) {
      probabilities.row<T>(row)[i] = narrow<T>(i >= begin && i < end ? seen.probability(x[i]) : 0.0F);
    }
  });
}

void CpuKernels::softmax_backward(Matrix probability_gradient, Matrix probabilities) {
  for_each_row(probabilities, [&]<class T>(T, int64_t row) {
    const float* gradient = probability_gradient.row<float>(row);
    T* p = probabilities.row<T>(row);
    // Dividing by the sum of the rounded probabilities keeps the result's own sum at zero.
    double weighted = 0;
    double total = 0;
    for (int64_t i = 0; i < probabilities.cols; ++i) {
      weighted += widen(p[i]) * gradient[i];
      total += widen(p[i]);
    }
    const auto mean = static_cast<float>(weighted / total);
    for (int64_t i = 0; i < probabilities.cols; ++i) p[i] = narrow<T>(widen(p[i]) * (gradient[i] - mean));
  });
}

}  // namespace spillway
