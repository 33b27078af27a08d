#pragma once

#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"

namespace spillway {

// One adapter within a fused product.
struct LowRankPart {
  Matrix wide;  // Its columns of the product, or of the product's gradient.
  Matrix down;  // x * A^T.
  Matrix up;    // B.
  float scale = 1;
  Matrix down_gradient;  // Either gradient may be left out.
  GradientSink up_gradient;
};

// Products with an adapter's B are bound by their passes over the wide operand. These take all the adapters of a
// product in one launch, and both gradients in one pass. On a GPU the type has 16 bits and rows are aligned to 16
// bytes.
class LowRankKernels : public KernelFamily {
 public:
  static constexpr size_t kMostParts = 4;
  static constexpr int kMostRank = 32;
  static constexpr int kGrain = 8;  // Of ranks and widths.

  // The gradients are summed by strips of so many columns and ranks, which about so many blocks share.
  static constexpr int kStripColumns = 512;
  static constexpr int kStripRanks = 16;
  static constexpr int kBlocks = 264;

  static int64_t strips(int64_t width, int64_t rank) {
    return ceil_div<int64_t>(width, kStripColumns) * ceil_div<int64_t>(rank, kStripRanks);
  }

  // For the strips of all parts.
  static int64_t workspace_bytes(int64_t tokens, int64_t strips) {
    return 4 * kStripRanks * (strips * tokens + (strips > kBlocks ? strips : kBlocks) * kStripColumns);
  }

  static std::unique_ptr<LowRankKernels> on_cpu();
  static std::unique_ptr<LowRankKernels> on_cuda(const KernelContext& context);

  // wide (+)= scale * down * up^T
  virtual void terms(std::span<const LowRankPart> parts, bool accumulate) = 0;

  // down_gradient = scale * wide * up, and up_gradient (+)= scale * wide^T * down. The shapes alone order the sums.
  virtual void gradients(std::span<const LowRankPart> parts, std::span<std::byte> workspace) = 0;
};

}  // namespace spillway
