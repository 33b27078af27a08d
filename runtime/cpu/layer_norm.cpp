#include <algorithm>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/layer_norm.h"

namespace spillway {
namespace {

// A row with mean 0 and variance 1.
template <class T>
struct Standardised {
  Standardised(const Norm& norm, int64_t row) : x(norm.x.row<T>(row)) {
    const auto width = static_cast<double>(norm.x.cols);
    double sum = 0;
    for (int64_t i = 0; i < norm.x.cols; ++i) sum += widen(x[i]);
    mean = static_cast<float>(sum / width);
    double squares = 0;
    for (int64_t i = 0; i < norm.x.cols; ++i) squares += (widen(x[i]) - mean) * (widen(x[i]) - mean);
    scale = 1 / std::sqrt(static_cast<float>(squares / width) + norm.epsilon);
  }

  float operator[](int64_t i) const { return (widen(x[i]) - mean) * scale; }

  const T* x;
  float mean, scale;
};

class CpuLayerNormKernels final : public LayerNormKernels {
 public:
  void layer_norm(const Norm& norm, Matrix bias, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      const Standardised<T> x(norm, row);
      for (int64_t i = 0; i < out.cols; ++i) {
        out.row<T>(row)[i] = narrow<T>(x[i] * widen(norm.weight.row<T>(0)[i]) + widen(bias.row<T>(0)[i]));
      }
    });
  }

  void layer_norm_backward(const Norm& norm, const NormGradients& gradients) override {
    const int64_t width = norm.x.cols;
    const int64_t lanes = gradients.partials.rows;
    for_each_row(norm.x.type, lanes, width * norm.x.rows / lanes, [&]<class T>(T, int64_t lane) {
      const T* weight = norm.weight.row<T>(0);
      auto* weight_gradient = gradients.partials.row<float>(lane);
      std::fill_n(weight_gradient, width, 0.0F);
      for (int64_t row = lane; row < norm.x.rows; row += lanes) {
        const Standardised<T> x(norm, row);
        const T* dy = gradients.of_output.row<T>(row);
        double sum = 0;
        double along = 0;
        for (int64_t i = 0; i < width; ++i) {
          sum += widen(dy[i]) * widen(weight[i]);
          along += widen(dy[i]) * widen(weight[i]) * x[i];
        }
        const auto mean = static_cast<float>(sum / static_cast<double>(width));
        const auto projection = static_cast<float>(along / static_cast<double>(width));
        for (int64_t i = 0; i < width; ++i) {
          weight_gradient[i] += widen(dy[i]) * x[i];
          const float gradient = (widen(dy[i]) * widen(weight[i]) - mean - x[i] * projection) * x.scale;
          gradients.of_input.row<T>(row)[i] =
              narrow<T>(gradients.addend ? gradient + widen(gradients.addend.row<T>(row)[i]) : gradient);
        }
      }
    });
  }
};

}  // namespace

std::unique_ptr<LayerNormKernels> LayerNormKernels::on_cpu() { return std::make_unique<CpuLayerNormKernels>(); }

}  // namespace spillway
