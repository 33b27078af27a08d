#include "runtime/kernels/fused_products.h"

#include "runtime/cpu/rows.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/product.h"

namespace spillway {
namespace {

// Calls body(the product for a run of tokens, a function that gives their rows of any matrix).
template <class Body>
void for_each_run(const FusedProduct& product, const Body& body) {
  for (int64_t first = 0; first < product.x.rows; first += FusedProductKernels::kCpuTokens) {
    const auto rows = [&](const Matrix& matrix) {
      return matrix.row_range(first, std::min(FusedProductKernels::kCpuTokens, product.x.rows - first));
    };
    body(FusedProduct{rows(product.x), product.weight, rows(product.thin), product.thin_weight}, rows);
  }
}

class CpuFusedProducts final : public FusedProductKernels {
 public:
  void spread(std::span<const ThinPart> parts, Matrix out) override {
    for_each_row(out, [&]<class T>(T, int64_t row) {
      for (int64_t column = 0; column < out.cols; ++column) {
        float value = 0;
        for (const ThinPart& part : parts) value += part.at<T>(row, column);
        out.row<T>(row)[column] = narrow<T>(value);
      }
    });
  }

  void forward(const FusedProduct& product, Matrix addend, Matrix bias, Matrix out) override {
    multiply(product, {.out = out, .transpose_b = true, .addend = addend, .bias = bias});
  }

  void forward_and_gate(const FusedProduct& product, const Gating& gating, Matrix gate_up, Matrix gated,
                        Workspace workspace) override {
    for_each_run(product, [&](const FusedProduct& run, const auto& rows) {
      const Matrix both = gate_up ? rows(gate_up) : Workspace(workspace).take(run.x.type, run.x.rows, run.weight.rows);
      forward(run, {}, {}, both);
      if (gated) glu_->glu(gating, both, rows(gated));
    });
  }

  void backward(const FusedProduct& product, Matrix addend, Matrix out) override {
    multiply(product, {.out = out, .addend = addend});
  }

  void backward_through_gating(const FusedProduct& product, const Gating& gating, Matrix gate_up, Matrix gated,
                               Workspace workspace) override {
    for_each_run(product, [&](const FusedProduct& run, const auto& rows) {
      const Matrix of_gated = Workspace(workspace).take(run.x.type, run.x.rows, run.weight.cols);
      backward(run, {}, of_gated);
      glu_->glu_backward(gating, rows(gate_up), of_gated, rows(gate_up), rows(gated));
    });
  }

 private:
  void multiply(const FusedProduct& product, Product call) {
    call.a = product.x;
    call.b = product.weight;
    products_->multiply(call);
    if (!product.thin) return;
    products_->multiply({.a = product.thin,
                         .b = product.thin_weight,
                         .out = call.out,
                         .transpose_b = call.transpose_b,
                         .addend = call.out});
  }

  std::unique_ptr<ProductKernels> products_ = ProductKernels::on_cpu();
  std::unique_ptr<GluKernels> glu_ = GluKernels::on_cpu();
};

}  // namespace

std::unique_ptr<FusedProductKernels> FusedProductKernels::on_cpu() { return std::make_unique<CpuFusedProducts>(); }

}  // namespace spillway
