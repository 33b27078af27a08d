#pragma once

#include <string>

#include "models/adapters/lora.h"
#include "runtime/ops/token_rows.h"

namespace spillway {

// Declares the changes to the rows that LoRA trains in the embedding or the head, if there are any.
inline ops::TokenRows trained_rows(Graph& graph, const Lora& lora, const std::string& table, int64_t width) {
  if (!lora.changes_rows_of(table)) return {};
  return {graph.parameter({table + kTokenChanges, {std::ssize(lora.tokens), width}}, {}, Sharding::kShared),
          lora.tokens};
}

}  // namespace spillway
