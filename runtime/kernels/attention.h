#pragma once

#include <span>

#include "runtime/base/matrix.h"
#include "runtime/kernels/attention_shape.h"
#include "runtime/kernels/family.h"

namespace spillway {

// Attention over some whole rows of a micro-batch. The matrices start at the first of these rows.
struct AttentionPiece {
  AttentionShape shape;
  std::span<const int32_t> row_starts;  // In host memory, with the end of the last row; the first need not be 0.
  const int32_t* device_row_starts = nullptr;
  int64_t longest_row = 0;  // The bounds that the plan allows for.
  int64_t most_tokens = 0;
  Matrix qkv;
  Matrix out;
  Matrix statistics;  // fp32, tokens x heads, laid out as the kernels like.
  Matrix out_gradient;
  Matrix qkv_gradient;
  std::span<std::byte> workspace;
  Matrix sinks;       // A score for each head, if the model has them. The statistics count them in.
  Matrix sink_terms;  // fp32, tokens x heads: the backward pass writes each query's term of their gradient.
};

constexpr int kMostRowsAPiece = 64;

// Attention whose scores never reach memory. Only GPUs have it, and ops::choose_attention says which takes a shape.
class FusedAttention : public KernelFamily {
 public:
  virtual void forward(const AttentionPiece& piece) = 0;
  virtual void backward(const AttentionPiece& piece) = 0;
};

// Its backward pass sums the queries' gradient with atomic additions, in an order that varies.
class CudnnAttention : public FusedAttention {
 public:
  static std::unique_ptr<CudnnAttention> on_cuda(const KernelContext& context);

  // A long row's heads go through it in this many equal parts, since its workspace is several times the queries' size.
  static int parts(const AttentionShape& shape, int64_t longest_row) {
    constexpr int64_t kMostElements = int64_t{1} << 26;
    for (int count = 1; count < shape.kv_heads; ++count) {
      if (shape.kv_heads % count == 0 && longest_row * shape.query_width() <= count * kMostElements) return count;
    }
    return shape.kv_heads;
  }
};

// Our own, for every GPU, and for heads whose size is a multiple of 8. A row's bits depend on that row alone.
class PortableAttention : public FusedAttention {
 public:
  static constexpr int kWidestHead = 512;
  static constexpr int64_t kBackwardBytesAQuery = 8;  // Of workspace, for each token and head.

  static std::unique_ptr<PortableAttention> on_cuda(const KernelContext& context);
};

// The same algorithm with Hopper's own instructions, and with the same workspace and statistics.
class HopperAttention : public FusedAttention {
 public:
  static bool takes(int head_size) {
    return head_size == 64 || head_size == 128 || head_size == 256 || head_size == 512;
  }

  static std::unique_ptr<HopperAttention> on_cuda(const KernelContext& context);
};

}  // namespace spillway
