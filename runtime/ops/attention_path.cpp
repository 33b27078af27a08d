#include "runtime/ops/attention_path.h"

#include <fmt/core.h>

namespace spillway::ops {
namespace {

// Empty if cuDNN takes packed rows, forward and backward, in a workspace that their tokens bound.
std::string why_not_cudnn(const Abilities& device, const AttentionShape& shape) {
  if (device.generation() != 9 && device.generation() != 10) {
    return fmt::format("cuDNN does not take packed rows on compute capability {}.{}", device.generation(),
                       device.compute_capability % 10);
  }
  if (device.cudnn_version == 0) return "cuDNN 9 or the NVRTC that it needs was not found";
  if (device.cudnn_version < 90600) return "cuDNN is older than 9.6";
  if (shape.head_size % 16 != 0 || shape.head_size > 128) {
    return fmt::format("no fused kernel takes heads of size {}", shape.head_size);
  }
  return "";
}

}  // namespace

AttentionChoice choose_attention(const Abilities& device, bool deterministic, const AttentionShape& shape, DType type) {
  using enum AttentionPath;
  if (!device.is_gpu()) return {};
  if (type == DType::kFp32) return {.why_plain = "no fused kernel takes fp32"};
  if (std::string reason = why_not_cudnn(device, shape); !reason.empty()) return {.why_plain = std::move(reason)};
  if (deterministic) return {kCudnn, kPlain, "cuDNN's backward pass is not deterministic"};
  return {kCudnn, kCudnn};
}

}  // namespace spillway::ops
