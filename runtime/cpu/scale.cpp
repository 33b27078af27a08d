#include "runtime/kernels/scale.h"
#include "runtime/cpu/rows.h"

namespace spillway {
namespace {

class CpuScaleKernels final : public ScaleKernels {
 public:
  void scale(Matrix x, float factor, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      for (int64_t i = 0; i < out.cols; ++i) out.row<T>(row)[i] = narrow<T>(factor * widen(x.row<T>(row)[i]));
    });
  }
};

}  // namespace

std::unique_ptr<ScaleKernels> ScaleKernels::on_cpu() { return std::make_unique<CpuScaleKernels>(); }

}  // namespace spillway
