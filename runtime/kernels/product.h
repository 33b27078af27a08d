#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// out = scale * op(a) * op(b) + addend + bias, summed in fp32. The addend may be `out` itself.
struct Product {
  Matrix a;
  Matrix b;
  Matrix out;
  bool transpose_a = false;
  bool transpose_b = false;
  float scale = 1;
  Matrix addend;
  Matrix bias;
  int64_t batch = 1;  // That many products, each operand moving on by its step, in elements.
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t out_step = 0;

  int64_t depth() const { return transpose_a ? a.rows : a.cols; }
};

struct Fp8Product;

class ProductKernels : public KernelFamily {
 public:
  static std::unique_ptr<ProductKernels> on_cpu();
  static std::unique_ptr<ProductKernels> on_cuda(const KernelContext& context);

  virtual void multiply(const Product& product) = 0;
  virtual void multiply_fp8(const Fp8Product& product) = 0;
};

}  // namespace spillway
