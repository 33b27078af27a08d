#include "runtime/kernels/dropout.h"
#include "runtime/cpu/rows.h"

namespace spillway {
namespace {

class CpuDropoutKernels final : public DropoutKernels {
 public:
  void dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      const RandomKey key = dropout.row_key(row);
      for (int64_t i = 0; i < out.cols; ++i) {
        const float kept = widen(x.row<T>(row)[i]) * dropout.factor(key, i);
        out.row<T>(row)[i] = narrow<T>(addend ? kept + widen(addend.row<T>(row)[i]) : kept);
      }
    });
  }
};

}  // namespace

std::unique_ptr<DropoutKernels> DropoutKernels::on_cpu() { return std::make_unique<CpuDropoutKernels>(); }

}  // namespace spillway
