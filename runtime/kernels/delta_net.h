#pragma once

// Gated DeltaNet between its projections. Each row of a micro-batch begins with a state S of zeros for each value head:
//
//   q, k, v = silu(causal convolution of the projected q, k, v);  k has length 1, and q has key_size^-1/2
//   beta = sigmoid(b);  g = -exp(A_log) * softplus(a + dt_bias)
//   S *= exp(g);  S += k * (beta * (v - S^T k))^T;  out = S^T q
//   result = rms_norm(out) * silu(z)

#include <cmath>
#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/delta_shape.h"
#include "runtime/kernels/family.h"

namespace spillway {

constexpr int kDeltaChunk = 64;          // Tokens. Also the widest convolution.
constexpr int kMostDeltaTokens = 16384;  // Of a piece.
constexpr int kMostDeltaRows = 128;
constexpr int kMostDeltaChunks = kMostDeltaTokens / kDeltaChunk + kMostDeltaRows;
constexpr float kDeltaLengthEpsilon = 1e-6F;  // Added to the squared length of a query or key.

// Rows are cut into chunks from their start, so only the last of each is short.
struct DeltaChunk {
  uint16_t first;  // Its first token, within the piece.
  uint8_t length;
  uint8_t before, after;  // How many tokens of its row precede and follow it, counted up to kDeltaChunk.

  // No two chunks that have tokens before them share a slot, nor do two that have tokens after them.
  constexpr int slot() const { return first / kDeltaChunk; }
};

struct DeltaRow {
  uint16_t first_chunk, chunks;
};

// It travels in the kernels' arguments, so no table on the device needs writing or searching.
struct DeltaCut {
  int row_count = 0;
  int chunk_count = 0;
  DeltaRow rows[kMostDeltaRows];  // The longest first.
  DeltaChunk chunks[kMostDeltaChunks];
};

struct DeltaWeights {
  Matrix convolution;  // qkv_width x convolution_width; the last column meets a token itself.
  Matrix log_rates;    // A_log
  Matrix step_biases;  // dt_bias
};

// Some whole rows, or one part of a long row. The matrices of tokens start at its first token.
struct DeltaPiece {
  DeltaNet shape;
  Matrix qkv;    // As projected. The convolution reads the tokens that precede a part, too.
  Matrix gates;  // b, then a.
  DeltaWeights weights;
  // q, k and v after the convolution, and then their gradients. Where a part has tokens after it, convolve_backward()
  // finds what it left of their first rows behind the part's own.
  Matrix mixed;
  Matrix out;  // In the backward pass, its gradient.
  // Where a part has tokens before or after it, the states there, laid out as the kernels like. The backward pass reads
  // the first, and turns the gradient of the second into that of the first.
  float* state_before = nullptr;
  float* state_after = nullptr;
  float* state_gradient = nullptr;
  Matrix qkv_gradient;
  Matrix gates_gradient;
  DeltaWeights partials;  // fp32, with as many rows each. The kernels add a share of the weight's gradient to each row.
  DeltaCut cut;
};

// An RMS norm over each run of weight.cols columns of x, times silu(gate).
struct GatedNorm {
  Matrix x;
  Matrix gate;
  Matrix weight;
  float epsilon = 0;
};

struct GatedNormGradients {
  Matrix of_output;
  Matrix of_x;
  Matrix of_gate;
  Matrix partials;  // fp32. Its rows add up to the weight's gradient.
};

// A row's bits depend on that row alone, however the pieces are cut.
class DeltaKernels : public KernelFamily {
 public:
  virtual void convolve(const DeltaPiece& piece) = 0;
  virtual void apply_rule(const DeltaPiece& piece, std::span<std::byte> workspace) = 0;
  virtual void gated_norm(const GatedNorm& norm, Matrix out) = 0;

  virtual void gated_norm_backward(const GatedNorm& norm, const GatedNormGradients& gradients) = 0;
  virtual void apply_rule_backward(const DeltaPiece& piece, std::span<std::byte> workspace) = 0;
  virtual void convolve_backward(const DeltaPiece& piece) = 0;
};

// A token at a time in fp32, for every size and type.
class PlainDeltaKernels : public DeltaKernels {
 public:
  static constexpr int kMostRowsAtOnce = 4;  // Each needs room for a chunk's states.

  static std::unique_ptr<PlainDeltaKernels> on_cpu();
  static std::unique_ptr<PlainDeltaKernels> on_cuda(const KernelContext& context);

  // For pieces of at most so many tokens.
  static int64_t workspace_bytes(const DeltaNet& shape, int64_t tokens, bool backward);
};

// A chunk at a time on tensor cores. It takes 16-bit types, one size of heads and of convolution, and aligned rows.
class ChunkedDeltaKernels : public DeltaKernels {
 public:
  static constexpr int kHeadSize = 128;
  static constexpr int kConvolutionWidth = 4;
  static constexpr int kLargestGroup = 64;
  // Of workspace, for each chunk and value head: what the scans need of it, and the terms of its gates' gradients.
  static constexpr int kRecordBytes = 11 * 1024;
  static constexpr int kTermBytes = 3 * 1024;

  static std::unique_ptr<ChunkedDeltaKernels> on_cuda(const KernelContext& context);

  static int64_t workspace_bytes(const DeltaNet& shape, int64_t tokens, bool backward);
};

// One token's gates for one value head.
struct DeltaGates {
  template <class T>
  static SPILLWAY_INLINE DeltaGates of(const DeltaPiece& piece, int token, int head) {
    const T* gates = piece.gates.row<T>(token);
    const float rate = expf(widen(piece.weights.log_rates.row<T>(0)[head]));
    const float step = widen(gates[piece.shape.value_heads + head]) + widen(piece.weights.step_biases.row<T>(0)[head]);
    return {1 / (1 + expf(-widen(gates[head]))), -rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))),
            -rate / (1 + expf(-step))};
  }

  float beta;
  float log_decay;  // g
  float slope;      // Its derivative by a.
};

}  // namespace spillway
