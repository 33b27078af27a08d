#include "runtime/ops/expert_path.h"

#include <algorithm>
#include <bit>

#include "runtime/ops/thin_experts.h"

namespace spillway::ops {

ExpertChoice choose_experts(const Abilities& device, DType type, int64_t rows, int64_t cols) {
  using enum ExpertPath;
  // A larger matrix does not stay in the cache, and fills the GPU by itself.
  constexpr int64_t kMostElements = int64_t{1} << 24;
  if (!device.is_gpu() || rows * cols > kMostElements) return {};
  if (type == DType::kFp32) return {kApart, "experts take a product each, since no grouped product takes fp32"};
  if ((rows % 8 != 0 || cols % 8 != 0) && !takes_padding(rows, cols)) {
    return {kApart, "experts take a product each, since their widths are not multiples of 8"};
  }
  // The portable kernel reaches 0.6 of cuBLASLt's rate on an H100, and less on 10.x. Only small experts repay that.
  if (device.generation() == 10) {
    // An estimate: a third of the rate, on a card that does 256 operations in the time of a byte.
    return rows * cols > kMostElements / 4 ? ExpertChoice{} : ExpertChoice{kPortable, "", 2.0 / 256};
  }
  if (device.generation() != 9) return {kPortable};
  if (type != DType::kBf16)
    return {kApart, "experts take a product each, since Hopper's grouped product takes only bf16"};
  if (!device.has_cutlass) return {kApart, "experts take a product each, since this build has no CUTLASS"};
  return {kHopper};
}

Matrix slot_room(const Launch& launch, size_t argument, int slots_a_token) {
  const Matrix tokens = launch[argument];
  return {tokens.data, tokens.type, launch.batch.extent.tokens * slots_a_token, tokens.cols / slots_a_token};
}

int64_t padded_slots(int64_t slots, int64_t slots_left) {
  const auto grain = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(slots)) / 16);
  return std::min(round_up(slots, std::clamp<int64_t>(grain, 1, 128)), slots_left);
}

// The wait for the counts empties the stream, and then the host takes about two launches' time for each product.
double launches_apart(int64_t experts) {
  constexpr double kWait = 8;
  return kWait + 2 * static_cast<double>(experts);
}

}  // namespace spillway::ops
