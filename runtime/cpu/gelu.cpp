#include "runtime/kernels/gelu.h"
#include "runtime/cpu/rows.h"

namespace spillway {
namespace {

class CpuGeluKernels final : public GeluKernels {
 public:
  void gelu(Gelu kind, Matrix x, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < out.cols; ++i) {
        const float value = widen(x.row<T>(row)[i]);
        out.row<T>(row)[i] = narrow<T>(value * gelu_gate(kind, value).value);
      }
    });
  }

  void gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) override {
    for_each_row(x, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < x.cols; ++i) {
        const float value = widen(x.row<T>(row)[i]);
        const GeluGate gate = gelu_gate(kind, value);
        x_gradient.row<T>(row)[i] = narrow<T>(widen(out_gradient.row<T>(row)[i]) * (gate.value + value * gate.slope));
      }
    });
  }
};

}  // namespace

std::unique_ptr<GeluKernels> GeluKernels::on_cpu() { return std::make_unique<CpuGeluKernels>(); }

}  // namespace spillway
