#pragma once

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

class BasicKernels : public KernelFamily {
 public:
  static std::unique_ptr<BasicKernels> on_cpu();
  static std::unique_ptr<BasicKernels> on_cuda(const KernelContext& context);

  virtual void fill(std::byte* data, int64_t bytes, uint8_t value) = 0;
  virtual void copy(Matrix from, Matrix to) = 0;  // Converts, if the types differ.
  virtual void add(Matrix a, Matrix b, Matrix out) = 0;
};

}  // namespace spillway
