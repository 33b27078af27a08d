#include "runtime/kernels/softmax.h"
#include "runtime/cpu/normaliser.h"
#include "runtime/cpu/rows.h"

namespace spillway {
namespace {

class CpuSoftmaxKernels final : public SoftmaxKernels {
 public:
  void softmax(Matrix scores, const CausalBand& band, Matrix probabilities, const SoftmaxSinks& sinks) override {
    for_each_row(probabilities, [&]<class T>(T, int64_t row) {
      const float* x = scores.row<float>(row);
      const int64_t begin = band.begin(row);
      const int64_t end = band.end(row);
      Normaliser seen = normaliser(x + begin, end - begin);
      if (sinks.scores) {
        const float sink = widen(sinks.score<T>(row));
        const float largest = std::max(seen.largest, sink);
        seen = {largest, seen.sum * std::exp(seen.largest - largest) + std::exp(sink - largest)};
        if (sinks.shares) sinks.share(row) = seen.probability(sink);
      }
      for (int64_t i = 0; i < scores.cols; ++i) {
        probabilities.row<T>(row)[i] = narrow<T>(i >= begin && i < end ? seen.probability(x[i]) : 0.0F);
      }
    });
  }

  void softmax_backward(Matrix probability_gradient, Matrix probabilities, const SoftmaxSinks& sinks) override {
    for_each_row(probabilities, [&]<class T>(T, int64_t row) {
      const float* gradient = probability_gradient.row<float>(row);
      T* p = probabilities.row<T>(row);
      // Dividing by the sum of the rounded probabilities keeps the result's own sum at zero.
      double weighted = 0;
      double total = sinks.scores ? sinks.share(row) : 0;
      for (int64_t i = 0; i < probabilities.cols; ++i) {
        weighted += widen(p[i]) * gradient[i];
        total += widen(p[i]);
      }
      const auto mean = static_cast<float>(weighted / total);
      if (sinks.scores) sinks.share(row) *= -mean;
      for (int64_t i = 0; i < probabilities.cols; ++i) p[i] = narrow<T>(widen(p[i]) * (gradient[i] - mean));
    });
  }
};

}  // namespace

std::unique_ptr<SoftmaxKernels> SoftmaxKernels::on_cpu() { return std::make_unique<CpuSoftmaxKernels>(); }

}  // namespace spillway
