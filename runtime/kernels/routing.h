#pragma once

#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/family.h"
#include "runtime/kernels/row_starts.h"

namespace spillway {

constexpr int kMostExperts = 1024;
constexpr int kMostExpertsAToken = 32;

// Each token's choice of experts. A slot is one choice of one token, and arrays of slots run token by token.
struct Routing {
  Matrix logits;  // Tokens x experts.
  int top_k = 0;
  bool normalise = false;      // A token's weights sum to 1.
  float* weights = nullptr;    // For each slot.
  int32_t* experts = nullptr;  // For each slot, a token's likeliest first.
};

// Orders a token's experts by logit, and equal ones by lower index. No two ranks are equal, not even those of NaNs, so
// a step that overflows still routes within bounds.
SPILLWAY_INLINE uint64_t expert_rank(float logit, int expert) {
  const uint32_t bits = bits_of(logit);
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 0x80000000U} << 32 | static_cast<uint32_t>(kMostExperts - expert);
}

SPILLWAY_INLINE int expert_of_rank(uint64_t rank) { return kMostExperts - static_cast<int>(rank & 0xffffffffU); }

class RoutingKernels : public KernelFamily {
 public:
  static std::unique_ptr<RoutingKernels> on_cpu();
  static std::unique_ptr<RoutingKernels> on_cuda(const KernelContext& context);

  virtual void route(const Routing& routing) = 0;
  // A stable sort of the slots by expert: each slot's place, each place's slot, and each expert's count.
  virtual void sort_slots(const int32_t* experts, int64_t slots, int32_t* places, int32_t* sources,
                          std::span<int32_t> counts) = 0;
  // For each token, the number of experts times the sum over them of its probability times their slots a token in its
  // row.
  virtual void balance_losses(const Routing& routing, const RowStarts& rows, float* losses) = 0;
  // From the gradient of the weights, and that of `balance_scale` times the sum of the balance losses.
  virtual void route_backward(const Routing& routing, const RowStarts& rows, const float* weight_gradients,
                              float balance_scale, Matrix logits_gradient) = 0;
  // Waits for the stream. The result is in host memory, and valid until the next call.
  virtual std::span<const int32_t> read_counts(std::span<const int32_t> counts) = 0;
  // From host memory, which is free again on return.
  virtual void write_counts(std::span<const int32_t> counts, int32_t* out) = 0;
};

}  // namespace spillway
