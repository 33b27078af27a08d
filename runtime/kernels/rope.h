#pragma once

#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

constexpr int kMostRopePairs = 256;

// Rotates, in each head, element i with element i + pairs, by position * frequencies[i].
struct Rotation {
  const int32_t* positions = nullptr;
  std::span<const float> frequencies;  // In host memory.
  float scale = 1;
  bool inverse = false;
};

class RopeKernels : public KernelFamily {
 public:
  static std::unique_ptr<RopeKernels> on_cpu();
  static std::unique_ptr<RopeKernels> on_cuda(const KernelContext& context);

  virtual void rotate(Matrix heads, const Rotation& rotation) = 0;
};

}  // namespace spillway
