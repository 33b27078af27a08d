#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "runtime/kernels.h"

namespace spillway {

class CublasProducts;
class CudnnAttention;

class CudaKernels final : public Kernels {
 public:
  CudaKernels(cudaStream_t stream, bool deterministic);
  ~CudaKernels() override;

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
  void swiglu_backward(Matrix gate_up, Matrix out_gradient, Matrix gate_up_gradient) override;
  void cross_entropy(Matrix logits, const int32_t* labels, float scale, float* losses) override;
  void softmax(Matrix scores, const CausalBand& band, Matrix probabilities) override;
  void softmax_backward(Matrix probability_gradient, Matrix probabilities) override;
  void power_sum(Matrix x, double p, std::span<double> partials, double* out) override;
  bool fused_attention(const AttentionPiece& piece) override;
  bool fused_attention_backward(const AttentionPiece& piece) override;

 private:
  cudaStream_t stream_;
  bool deterministic_;
  std::unique_ptr<CublasProducts> products_;
  std::unique_ptr<CudnnAttention> attention_;
};

}  // namespace spillway
