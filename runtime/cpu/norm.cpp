#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/norm.h"

namespace spillway {
namespace {

// One run of a norm.
template <class T>
struct Run {
  Run(const Norm& norm, int64_t index) : norm(norm), index(index), x(spaced_in(norm.x)) {}

  T* in(const Matrix& matrix, int64_t pitch) const {
    return matrix ? matrix.row<T>(index / norm.runs_a_row()) + index % norm.runs_a_row() * pitch : nullptr;
  }
  T* spaced_in(const Matrix& matrix) const { return in(matrix, norm.pitch); }
  T* packed_in(const Matrix& matrix) const { return in(matrix, norm.weight.cols); }
  float gain(int64_t i) const {
    return norm.scale * (norm.offset + (norm.weight ? widen(norm.weight.row<T>(0)[i]) : 0));
  }

  // Element i of the rotation of what `at` gives, or of the opposite one.
  template <class At>
  float turned(int64_t i, bool opposite, const At& at) const {
    const int64_t pairs = norm.turns.cols / 2;
    if (i >= 2 * pairs) return at(i);
    const float* turns = norm.turns.row<float>(index / norm.runs_a_row()) + i % pairs;
    const float across = at((i + pairs) % (2 * pairs)) * turns[pairs];
    return at(i) * turns[0] + ((i < pairs) == opposite ? across : -across);
  }

  // Of the result before its rotation.
  float gradient(const T* dy, int64_t i) const {
    return turned(i, true, [&](int64_t j) { return widen(dy[j]); });
  }

  std::array<double, 2> sums(const T* dy) const {
    if (norm.sums != nullptr) return {norm.sums[2 * index], norm.sums[2 * index + 1]};
    std::array<double, 2> sums{};
    for (int64_t i = 0; i < norm.weight.cols; ++i) sums[0] += widen(x[i]) * widen(x[i]);
    for (int64_t i = 0; dy != nullptr && i < norm.weight.cols; ++i) sums[1] += gradient(dy, i) * gain(i) * widen(x[i]);
    return sums;
  }

  float mean(double sum) const { return static_cast<float>(sum / static_cast<double>(norm.whole_width)); }
  float inverse_rms(double squares) const { return 1 / std::sqrt(mean(squares) + norm.epsilon); }

  const Norm& norm;
  int64_t index;
  const T* x;
};

template <class Body>
void for_each_run(const Norm& norm, const Body& body) {
  for_each_row(norm.x.type, norm.x.rows * norm.runs_a_row(), norm.weight.cols,
               [&]<class T>(T, int64_t index) { body(Run<T>(norm, index)); });
}

class CpuNormKernels final : public NormKernels {
 public:
  void rms_norm(const Norm& norm, Matrix out, Matrix addend) override {
    for_each_run(norm, [&]<class T>(const Run<T>& run) {
      T* y = run.packed_in(out);
      const T* more = run.packed_in(addend);
      const float inverse = run.inverse_rms(run.sums(nullptr)[0]);
      for (int64_t i = 0; i < norm.weight.cols; ++i) {
        const float normed = run.turned(i, false, [&](int64_t j) { return widen(run.x[j]) * inverse * run.gain(j); });
        y[i] = narrow<T>(more ? normed + widen(more[i]) : normed);
      }
    });
  }

  void rms_norm_backward(const Norm& norm, const NormGradients& gradients) override {
    const int64_t width = norm.weight.cols;
    const int64_t runs = norm.x.rows * norm.runs_a_row();
    const int64_t lanes = gradients.partials.rows;
    for_each_row(norm.x.type, lanes, width * runs / lanes, [&]<class T>(T, int64_t lane) {
      auto* weight_gradient = gradients.partials.row<float>(lane);
      std::fill_n(weight_gradient, width, 0.0F);
      for (int64_t index = lane; index < runs; index += lanes) {
        const Run<T> run(norm, index);
        const T* dy = run.packed_in(gradients.of_output);
        const T* addend = run.spaced_in(gradients.addend);
        T* dx = run.spaced_in(gradients.of_input);
        const auto [squares, along] = run.sums(dy);
        const float inverse = run.inverse_rms(squares);
        const float projection = run.mean(along) * inverse * inverse;
        for (int64_t i = 0; i < width; ++i) {
          const float of_normed = run.gradient(dy, i);
          weight_gradient[i] += of_normed * widen(run.x[i]) * (inverse * norm.scale);
          const float gradient = (of_normed * run.gain(i) - widen(run.x[i]) * projection) * inverse;
          dx[i] = narrow<T>(addend ? gradient + widen(addend[i]) : gradient);
        }
      }
    });
  }

  void sum_runs(const Norm& norm, Matrix of_output, float* sums) override {
    for_each_run(norm, [&]<class T>(const Run<T>& run) {
      std::ranges::transform(run.sums(run.packed_in(of_output)), sums + 2 * run.index,
                             [](double sum) { return static_cast<float>(sum); });
    });
  }
};

}  // namespace

std::unique_ptr<NormKernels> NormKernels::on_cpu() { return std::make_unique<CpuNormKernels>(); }

}  // namespace spillway
