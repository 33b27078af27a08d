#pragma once

// Attention from products and softmaxes, a block of queries at a time. It takes every type and head size on every
// backend, sums in a fixed order, and needs nothing saved from the forward pass.

#include "runtime/graph/op.h"
#include "runtime/kernels/attention.h"
#include "runtime/kernels/dropout.h"

namespace spillway::ops {

constexpr int64_t kPlainQueriesABlock = 256;

int64_t plain_attention_workspace(const AttentionShape& shape, DType type, int64_t longest_row, bool backward);
void plain_attention(Kernels& kernels, const AttentionPiece& piece, const Dropout& dropout = {});
void plain_attention_backward(Kernels& kernels, const AttentionPiece& piece, const Dropout& dropout = {});

}  // namespace spillway::ops
