#include "runtime/kernels/scale.h"
#include "runtime/cpu/rows.h"

namespace spillway {
namespace {

class CpuScaleKernels final : public ScaleKernels {
 public:
  void scale(const Scaling& s) override {
    for_each_row(s.x, [&]<class T>(T, int64_t row) {
      const float factor = s.scalar ? s.factor * widen(*s.scalar.row<T>(0)) : s.factor;
      for (int64_t run = 0; run < s.runs; ++run) {
        const T* x = s.x.row<T>(row) + run * s.x_pitch;
        for (int64_t i = 0, to = run * s.out_pitch; i < s.run; ++i, ++to) {
          const float term = factor * widen(x[i]);
          s.out.row<T>(row)[to] = narrow<T>(s.addend ? term + widen(s.addend.row<T>(row)[to]) : term);
        }
      }
    });
  }
};

}  // namespace

std::unique_ptr<ScaleKernels> ScaleKernels::on_cpu() { return std::make_unique<CpuScaleKernels>(); }

}  // namespace spillway
