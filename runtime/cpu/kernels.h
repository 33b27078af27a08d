#pragma once

#include "runtime/kernels/kernels.h"

namespace spillway {

// The readable reference. Work is cut by shape alone, so results do not depend on the number of threads.
class CpuKernels final : public Kernels {
 public:
  CpuKernels();

  void fill(std::byte* data, int64_t bytes, uint8_t value) override;
  void copy(Matrix from, Matrix to) override;
  void add(Matrix a, Matrix b, Matrix out) override;
  void multiply(const Product& product) override;
  void accumulate(Matrix term, Matrix sum, RandomKey key, int64_t first) override;
  void partial_sums(Matrix x, Matrix partials) override;
  void sum_partials(Matrix partials, const GradientSink& sink) override;
  void embed(const int32_t* ids, Matrix table, Matrix out) override;
  void embed_backward(const int32_t* ids, const int32_t* order, Matrix out_gradient, int32_t padding_id,
                      const GradientSink& sink) override;
  void rms_norm(const Norm& norm, Matrix out) override;
  void rms_norm_backward(const Norm& norm, const NormGradients& gradients) override;
  void rotate(Matrix heads, const Rotation& rotation) override;
  void swiglu(Matrix gate_up, Matrix out) override;
  void swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient, Matrix out) override;
  void layer_norm(const Norm& norm, Matrix bias, Matrix out) override;
  void layer_norm_backward(const Norm& norm, const NormGradients& gradients) override;
  void gelu(Gelu kind, Matrix x, Matrix out) override;
  void gelu_backward(Gelu kind, Matrix x, Matrix out_gradient, Matrix x_gradient) override;
  void dropout(Matrix x, const Dropout& dropout, Matrix addend, Matrix out) override;
  void sum_by_position(Matrix x, const RowStarts& rows, const GradientSink& sink) override;
  void route(const Routing& routing) override;
  void sort_slots(const int32_t* experts, int64_t slots, int32_t* places, std::span<int32_t> counts) override;
  void balance_losses(const Routing& routing, const RowStarts& rows, float* losses) override;
  void route_backward(const Routing& routing, const RowStarts& rows, const float* weight_gradients, float balance_scale,
                      Matrix logits_gradient) override;
  std::span<const int32_t> read_counts(std::span<const int32_t> counts) override;
  void write_counts(std::span<const int32_t> counts, int32_t* out) override;
  void dispatch(Matrix x, const Slots& slots, Matrix sorted) override;
  void combine(Matrix sorted, const Slots& slots, Matrix addend, Matrix out) override;
  void combine_backward(Matrix sorted, const Slots& slots, Matrix out_gradient, float* weight_gradients) override;
  void cross_entropy(Matrix logits, const int32_t* labels, LossWeights weights, float* losses) override;
  void localize_ids(const int32_t* ids, int64_t tokens, int32_t first, int32_t count, int32_t* out) override;
  void summarize_logits(const LogitShare& share, LogitSummary* out) override;
  void split_cross_entropy(const LogitShare& share, const LogitSummary* summaries, int ranks, LossWeights weights,
                           float* losses) override;
  void softmax(Matrix scores, const CausalBand& band, Matrix probabilities) override;
  void softmax_backward(Matrix probability_gradient, Matrix probabilities) override;
  void power_sum(Matrix x, double p, std::span<double> partials, double* out) override;
};

}  // namespace spillway
