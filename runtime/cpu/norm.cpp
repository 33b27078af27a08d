#include <algorithm>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/norm.h"

namespace spillway {
namespace {

template <class T>
T* run_of(const Matrix& matrix, int64_t width, int64_t run) {
  const int64_t runs_a_row = matrix.cols / width;
  return matrix.row<T>(run / runs_a_row) + run % runs_a_row * width;
}

template <class T>
float inverse_rms(const T* x, int64_t width, float epsilon) {
  double squares = 0;
  for (int64_t i = 0; i < width; ++i) squares += widen(x[i]) * widen(x[i]);
  return 1 / std::sqrt(static_cast<float>(squares / static_cast<double>(width)) + epsilon);
}

class CpuNormKernels final : public NormKernels {
 public:
  void rms_norm(const Norm& norm, Matrix out) override {
    const int64_t width = norm.weight.cols;
    for_each_row(out.type, out.rows * (out.cols / width), width, [&]<class T>(T, int64_t run) {
      const T* x = run_of<T>(norm.x, width, run);
      T* y = run_of<T>(out, width, run);
      const float scale = inverse_rms(x, width, norm.epsilon);
      for (int64_t i = 0; i < width; ++i) y[i] = narrow<T>(widen(x[i]) * scale * widen(norm.weight.row<T>(0)[i]));
    });
  }

  void rms_norm_backward(const Norm& norm, const NormGradients& gradients) override {
    const int64_t width = norm.weight.cols;
    const int64_t runs = norm.x.rows * (norm.x.cols / width);
    const int64_t lanes = gradients.partials.rows;
    for_each_row(norm.x.type, lanes, width * runs / lanes, [&]<class T>(T, int64_t lane) {
      const T* weight = norm.weight.row<T>(0);
      auto* weight_gradient = gradients.partials.row<float>(lane);
      std::fill_n(weight_gradient, width, 0.0F);
      for (int64_t run = lane; run < runs; run += lanes) {
        const T* x = run_of<T>(norm.x, width, run);
        const T* dy = run_of<T>(gradients.of_output, width, run);
        const T* addend = gradients.addend ? run_of<T>(gradients.addend, width, run) : nullptr;
        T* dx = run_of<T>(gradients.of_input, width, run);
        const float scale = inverse_rms(x, width, norm.epsilon);
        double along = 0;
        for (int64_t i = 0; i < width; ++i) along += widen(dy[i]) * widen(weight[i]) * widen(x[i]);
        const float projection = static_cast<float>(along / static_cast<double>(width)) * scale * scale;
        for (int64_t i = 0; i < width; ++i) {
          weight_gradient[i] += widen(dy[i]) * widen(x[i]) * scale;
          const float gradient = (widen(dy[i]) * widen(weight[i]) - widen(x[i]) * projection) * scale;
          dx[i] = narrow<T>(addend ? gradient + widen(addend[i]) : gradient);
        }
      }
    });
  }
};

}  // namespace

std::unique_ptr<NormKernels> NormKernels::on_cpu() { return std::make_unique<CpuNormKernels>(); }

}  // namespace spillway
