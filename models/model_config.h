#pragma once

#include <functional>
#include <string_view>

#include "runtime/base/error.h"
#include "runtime/graph/graph.h"

namespace spillway {

// A model of any family, as the tools need to know it.
struct ModelConfig {
  std::string_view architecture;  // Its class in transformers.
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  bool tied_embeddings = false;
  bool learned_positions = false;  // Then max_positions is a hard limit.
  bool masked_lm = false;
  std::function<Graph(GraphOptions)> graph;

  void check_sequence_length(int64_t length) const {
    if (!learned_positions || length <= max_positions) return;
    refuse("--seq-len is {}, but the model has learned only {} positions; use at most that", length, max_positions);
  }
};

}  // namespace spillway
