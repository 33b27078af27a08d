#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

#include "models/fine_tuning.h"
#include "models/hf/tensor_names.h"
#include "runtime/base/error.h"
#include "runtime/graph/graph.h"

namespace spillway {

// What a config says of the experts' balance loss.
struct BalanceLoss {
  float coefficient = 0;
  bool added = false;  // Otherwise transformers leaves it out.
};

// A model of any family, as the tools need to know it.
struct ModelConfig {
  std::string_view architecture;  // Its class in transformers.
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  bool learned_positions = false;  // Then max_positions is a hard limit.
  bool masked_lm = false;
  bool takes_adapters = false;
  bool transposed_projections = false;      // Their weights are stored inputs x outputs.
  std::optional<BalanceLoss> balance_loss;  // If it has experts.
  TensorNames names;
  std::function<Graph(GraphOptions, const FineTuning&)> graph;
  // Edits an export's config.json so that transformers 4 and 5 read it alike. It may be empty.
  std::function<void(nlohmann::json&)> respell;

  void check_sequence_length(int64_t length) const {
    if (!learned_positions || length <= max_positions) return;
    refuse("--seq-len is {}, but the model has learned only {} positions; use at most that", length, max_positions);
  }
};

}  // namespace spillway
