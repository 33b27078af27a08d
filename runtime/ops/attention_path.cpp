#include "runtime/ops/attention_path.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "runtime/kernels/attention.h"

namespace spillway::ops {
namespace {

// These GPUs have tensor instructions of their own, which cuDNN uses and which are faster than those that all share.
bool suits_cudnn(const Abilities& device) { return device.generation() == 9 || device.generation() == 10; }

}  // namespace

// Whether rows are packed is not known when planning, so cuDNN must take both kinds, in a workspace that the tokens
// bound. On compute capability 8.x and 12.x its backward pass does not.
AttentionChoice choose_attention(const Abilities& device, bool deterministic, const AttentionShape& shape, DType type) {
  using enum AttentionPath;
  if (!device.is_gpu()) return {};
  if (type == DType::kFp32) return {kPlain, "attention is not fused, since no fused kernel takes fp32"};
  if (shape.head_size % 8 != 0 || shape.head_size > PortableAttention::kWidestHead) {
    return {kPlain, fmt::format("attention is not fused, since no fused kernel takes heads of {}", shape.head_size)};
  }
  if (!suits_cudnn(device) || deterministic || (shape.head_size != 64 && shape.head_size != 128)) return {kPortable};
  if (device.cudnn_version == 0) {
    return {kPortable, "attention does without cuDNN, since libcudnn.so.9 or the NVRTC that it needs was not found"};
  }
  if (device.cudnn_version < 90600) return {kPortable, "attention does without cuDNN, which is older than 9.6"};
  return {kCudnn};
}

bool prefers_portable_backward(const Abilities& device, const AttentionShape& shape,
                               std::span<const int32_t> row_starts, int64_t longest_row) {
  // From an H100. Larger groups of heads leave the keys' gradient too few blocks.
  constexpr int64_t kLongestMeanRow = 1536;
  constexpr int kLargestGroup = 4;
  const int64_t tokens = row_starts.back() - row_starts.front();
  // Only for packed rows does cuDNN lay the statistics out as the portable kernels do.
  const bool packed = tokens != (std::ssize(row_starts) - 1) * longest_row;
  int64_t pairs = 0;
  for (size_t row = 1; row < row_starts.size(); ++row) {
    const int64_t length = row_starts[row] - row_starts[row - 1];
    pairs += shape.causal ? length * length : 2 * length * length;
  }
  return device.generation() == 9 && packed && CudnnAttention::parts(shape, longest_row) == 1 &&
         shape.heads <= kLargestGroup * shape.kv_heads && pairs <= kLongestMeanRow * tokens;
}

// Measured on an H100. For other cards it is scaled by what the shared instructions reach of their fastest products.
double portable_slowdown(const Abilities& device, const AttentionShape& shape, bool backward) {
  const auto width = static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(shape.head_size, 64))));
  const double on_hopper = backward ? (width > 128 ? 3.4 : 2.0) : (width == 128 ? 1.4 : 1.6);
  const double card = device.generation() == 10 ? 2 : (suits_cudnn(device) ? 1 : 0.7);
  return on_hopper * card * width / shape.head_size;
}

}  // namespace spillway::ops
