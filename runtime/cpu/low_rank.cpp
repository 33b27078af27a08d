#include "runtime/kernels/low_rank.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/sums.h"

namespace spillway {
namespace {

class CpuLowRankKernels final : public LowRankKernels {
 public:
  void terms(std::span<const LowRankPart> parts, bool accumulate) override {
    for (const LowRankPart& part : parts) {
      products_->multiply({.a = part.down,
                           .b = part.up,
                           .out = part.wide,
                           .transpose_b = true,
                           .scale = part.scale,
                           .addend = accumulate ? part.wide : Matrix{}});
    }
  }

  void gradients(std::span<const LowRankPart> parts, std::span<std::byte> workspace) override {
    for (const LowRankPart& part : parts) {
      if (part.down_gradient)
        products_->multiply({.a = part.wide, .b = part.up, .out = part.down_gradient, .scale = part.scale});
      if (!part.up_gradient) continue;
      const Matrix term{workspace.data(), DType::kFp32, part.up.rows, part.up.cols};
      products_->multiply({.a = part.wide, .b = part.down, .out = term, .transpose_a = true, .scale = part.scale});
      const auto flat = [](const Matrix& matrix) {
        return Matrix{matrix.data, matrix.type, 1, matrix.rows * matrix.cols};
      };
      const GradientSink& sink = part.up_gradient;
      sums_->sum_partials(flat(term), {flat(sink.values), sink.accumulate, sink.key});
    }
  }

 private:
  std::unique_ptr<ProductKernels> products_ = ProductKernels::on_cpu();
  std::unique_ptr<SumKernels> sums_ = SumKernels::on_cpu();
};

}  // namespace

std::unique_ptr<LowRankKernels> LowRankKernels::on_cpu() { return std::make_unique<CpuLowRankKernels>(); }

}  // namespace spillway
