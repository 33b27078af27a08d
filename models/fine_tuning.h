#pragma once

#include "models/adapters/lora.h"

namespace spillway {

// What a run, and not the model's config, decides about a graph.
struct FineTuning {
  Lora lora;
  float balance_weight = 0;  // Of the experts' balance loss.
};

}  // namespace spillway
