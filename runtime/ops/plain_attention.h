#pragma once

// Attention from products and softmaxes, a block of queries at a time. It takes every type and head size on every
// backend, sums in a fixed order, and needs nothing saved from the forward pass.

#include "runtime/graph/op.h"

namespace spillway::ops {

int64_t plain_attention_workspace(const AttentionShape& shape, DType type, int64_t longest_row, bool backward);
void plain_attention(Kernels& kernels, const AttentionPiece& piece);
void plain_attention_backward(Kernels& kernels, const AttentionPiece& piece);

}  // namespace spillway::ops
