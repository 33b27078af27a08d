#pragma once

// The frozen projections of a LoRA run, held as codes.

#include <functional>
#include <memory>
#include <optional>

#include "models/hf/weights.h"
#include "runtime/graph/graph.h"

namespace spillway {

struct BaseChoice {
  std::optional<Codes> asked;  // By --base-dtype.
  bool adapted = false;
  bool from_scratch = false;
};

// For GraphOptions::codes_of. A quantised folder keeps its own codes, which its config tells if `weights` is null.
// Without adapters nothing is coded.
std::function<Codes(const std::string&)> base_codes(const BaseChoice& choice, const Json& config,
                                                    const TensorNames& names,
                                                    std::shared_ptr<const WeightFiles> weights);

bool has_codes(const Graph& graph);

// `source`, but for the graph's coded tensors: their codes are those of `base`, and their values what a product reads.
std::shared_ptr<const TensorSource> as_encoded(std::shared_ptr<const TensorSource> source,
                                               std::shared_ptr<const TensorSource> base, const Graph& graph);

}  // namespace spillway
