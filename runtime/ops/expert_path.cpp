#include "runtime/ops/expert_path.h"

namespace spillway::ops {

ExpertChoice choose_experts(const Abilities& device, DType type, int64_t rows, int64_t cols) {
  using enum ExpertPath;
  // A larger matrix does not stay in the cache, and fills the GPU by itself.
  constexpr int64_t kMostElements = int64_t{1} << 24;
  if (!device.is_gpu() || rows * cols > kMostElements) return {};
  if (type == DType::kFp32) return {kApart, "experts take a product each, since no grouped product takes fp32"};
  if (rows % 8 != 0 || cols % 8 != 0) {
    return {kApart, "experts take a product each, since their widths are not multiples of 8"};
  }
  if (device.generation() != 9) return {kPortable};
  if (type != DType::kBf16) return {kPortable, "experts do without Hopper's grouped product, which takes only bf16"};
  if (!device.has_cutlass) return {kPortable, "experts do without Hopper's grouped product: this build has no CUTLASS"};
  return {kHopper};
}

}  // namespace spillway::ops
