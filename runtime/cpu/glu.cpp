#include "runtime/kernels/glu.h"
#include "runtime/cpu/rows.h"
#include "runtime/cpu/sigmoid.h"

namespace spillway {
namespace {

// Where element i of the result finds its two inputs.
struct Pairs {
  Pairs(const Gating& gating, int64_t width)
      : step(gating.interleaved ? 2 : 1), to_up(gating.interleaved ? 1 : width) {}

  int64_t step;
  int64_t to_up;
};

class CpuGluKernels final : public GluKernels {
 public:
  void glu(const Gating& gating, Matrix gate_up, Matrix out) override {
    const Pairs pairs(gating, out.cols);
    for_each_row(out, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < out.cols; ++i) {
        const T* in = gate_up.row<T>(row) + i * pairs.step;
        out.row<T>(row)[i] = narrow<T>(gated(gating, widen(in[0]), widen(in[pairs.to_up]), exact_sigmoid).value);
      }
    });
  }

  void glu_backward(const Gating& gating, Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient,
                    Matrix out) override {
    const Pairs pairs(gating, out_gradient.cols);
    for_each_row(out_gradient, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < out_gradient.cols; ++i) {
        const T* in = gate_up.row<T>(row) + i * pairs.step;
        const Gated result = gated(gating, widen(in[0]), widen(in[pairs.to_up]), exact_sigmoid);
        const float gradient = widen(out_gradient.row<T>(row)[i]);
        T* of_in = gate_up_gradient.row<T>(row) + i * pairs.step;
        of_in[0] = narrow<T>(gradient * result.by_gate);
        of_in[pairs.to_up] = narrow<T>(gradient * result.by_up);
        if (out) out.row<T>(row)[i] = narrow<T>(result.value);
      }
    });
  }

  void sigmoid_gate(Matrix x, Matrix gate, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < x.cols; ++i)
        out.row<T>(row)[i] = narrow<T>(widen(x.row<T>(row)[i]) * exact_sigmoid(widen(gate.row<T>(row)[i % gate.cols])));
    });
  }

  void sigmoid_gate_backward(Matrix x, Matrix gate, Matrix out_gradient, Matrix x_gradient,
                             Matrix gate_gradient) override {
    const int64_t each = x.cols / gate.cols;
    for_each_row(x, [&]<class T>(T, int64_t row) {
      for (int64_t column = 0; column < gate.cols; ++column) {
        const float s = exact_sigmoid(widen(gate.row<T>(row)[column]));
        double along = 0;
        for (int64_t i = column * each; i < (column + 1) * each; ++i) {
          const float gradient = widen(out_gradient.row<T>(row)[i]);
          along += gradient * widen(x.row<T>(row)[i]);
          x_gradient.row<T>(row)[i] = narrow<T>(gradient * s);
        }
        gate_gradient.row<T>(row)[column] = narrow<T>(static_cast<float>(along) * s * (1 - s));
      }
    });
  }
};

}  // namespace

std::unique_ptr<GluKernels> GluKernels::on_cpu() { return std::make_unique<CpuGluKernels>(); }

}  // namespace spillway
