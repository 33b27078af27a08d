#include <cmath>

#include "runtime/cpu/rows.h"
#include "runtime/kernels/swiglu.h"

namespace spillway {
namespace {

class CpuSwigluKernels final : public SwigluKernels {
 public:
  void swiglu(Matrix gate_up, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      const T* in = gate_up.row<T>(row);
      for (int64_t i = 0; i < out.cols; ++i) {
        const float gate = widen(in[i]);
        out.row<T>(row)[i] = narrow<T>(gate / (1 + std::exp(-gate)) * widen(in[out.cols + i]));
      }
    });
  }

  void swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) override {
    const int64_t width = out_gradient.cols;
    for_each_row(out_gradient, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < width; ++i) {
        const float gate = widen(gate_up.row<T>(row)[i]);
        const float up = widen(gate_up.row<T>(row)[width + i]);
        const float denominator = 1 + std::exp(-gate);
        const float sigmoid = 1 / denominator;
        const float gradient = widen(out_gradient.row<T>(row)[i]);
        gate_up_gradient.row<T>(row)[i] = narrow<T>(gradient * up * sigmoid * (1 + gate * (1 - sigmoid)));
        gate_up_gradient.row<T>(row)[width + i] = narrow<T>(gradient * gate * sigmoid);
        if (out) out.row<T>(row)[i] = narrow<T>(gate / denominator * up);
      }
    });
  }
};

}  // namespace

std::unique_ptr<SwigluKernels> SwigluKernels::on_cpu() { return std::make_unique<CpuSwigluKernels>(); }

}  // namespace spillway
