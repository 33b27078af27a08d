#include "runtime/ops/attention_path.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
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
  const AttentionPath own = device.generation() == 9 && HopperAttention::takes(shape.head_size) ? kHopper : kPortable;
  if (!suits_cudnn(device) || deterministic || (shape.head_size != 64 && shape.head_size != 128)) return {own};
  if (device.cudnn_version == 0) {
    return {own, "attention does without cuDNN, since libcudnn.so.9 or the NVRTC that it needs was not found"};
  }
  if (device.cudnn_version < 90600) return {own, "attention does without cuDNN, which is older than 9.6"};
  return {kCudnn};
}

double keys_a_query(const AttentionShape& shape, int64_t row) {
  const auto length = static_cast<double>(row);
  const double reach = shape.window > 0 ? std::min<double>(shape.window, length) : length;
  return shape.causal ? reach * (1 - reach / (2 * length)) : length;
}

AttentionPath path_for_rows(AttentionPath chosen, const Abilities& device, const AttentionShape& shape, int64_t row,
                            bool packed) {
  const double most_keys = packed ? 4096 : 2048;  // From an H100.
  const bool ours =
      chosen == AttentionPath::kCudnn && device.generation() == 9 && keys_a_query(shape, row) <= most_keys;
  return ours ? AttentionPath::kHopper : chosen;
}

// Fitted to an H100. For other cards the portable kernels are scaled by what the shared instructions reach of their
// fastest products.
AttentionPrice price_of(AttentionPath path, const Abilities& device, const AttentionShape& shape, bool packed,
                        bool backward) {
  // Forward, then backward; for heads of 64, 128 and so on.
  using ByWidth = std::array<AttentionPrice, 4>;
  constexpr std::array kOfHopper = {ByWidth{{{1.2, 4}, {0.85, 3}, {0.72, 2.5}, {1.33, 3}}},
                                    ByWidth{{{1.25, 7.5}, {1.08, 6.5}, {1.08, 6.5}, {2.25, 7}}}};
  constexpr std::array kOfPortable = {ByWidth{{{1.55, 5}, {1.5, 2.5}, {1.8, 2}, {2.15, 4.5}}},
                                      ByWidth{{{2.1, 8}, {2.25, 7}, {3.0, 8}, {3.6, 13}}}};
  const auto width = std::bit_ceil(static_cast<unsigned>(std::max(shape.head_size, 64)));
  const int size = std::countr_zero(width / 64);
  if (path == AttentionPath::kHopper) {
    AttentionPrice price = kOfHopper[backward ? 1 : 0].at(size);
    // The fewer queries share a head of keys and values, the more those count.
    price.passes += (backward ? 6.0 : 2.0) * shape.kv_heads / shape.heads;
    return price;
  }
  if (path != AttentionPath::kPortable)
    return {1, backward ? (packed && path == AttentionPath::kCudnn ? 25.0 : 19.0) : 3};
  AttentionPrice price = kOfPortable[backward ? 1 : 0].at(size);
  price.slowdown *= (device.generation() == 10 ? 2 : (suits_cudnn(device) ? 1 : 0.7)) * width / shape.head_size;
  return price;
}

}  // namespace spillway::ops
