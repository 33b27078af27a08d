#pragma once

// A trained change to a few rows of a frozen embedding or head. Its gradient and state are as small as those rows.

#include <span>
#include <vector>

#include "runtime/graph/graph.h"

namespace spillway::ops {

struct TokenRows {
  ValueId changes = kNoValue;       // A row for each token. Tensor ranks share it.
  std::span<const int32_t> tokens;  // Ascending.
};

// Tokens that follow each other, which kernels take at once.
struct TokenRun {
  int32_t token = 0;
  int32_t row = 0;
  int32_t count = 0;

  Matrix rows_of(Matrix changes) const { return changes.row_range(row, count); }
  Matrix columns_of(Matrix logits) const { return logits.columns(token, count); }
};

std::vector<TokenRun> runs_of(std::span<const int32_t> tokens);

// Adds their changes, if any, to the embedded tokens, before those are summed over the tensor ranks. Looking up
// `padding_id` sends no gradient.
ValueId add_token_rows(Graph& graph, ValueId embedded, const TokenRows& rows, int32_t padding_id);

// As head_loss in ops.h, with these changes to the head. With a cap, a logit x counts as cap * tanh(x / cap).
void head_loss(Graph& graph, ValueId x, ValueId weight, ValueId bias, const TokenRows& rows, float cap = 0);

}  // namespace spillway::ops
