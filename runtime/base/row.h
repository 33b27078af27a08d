#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace spillway {

constexpr int32_t kIgnoredLabel = -100;

// One example. Labels line up with the ids; a causal model shifts them itself, so the first is never a target.
struct Row {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
  std::shared_ptr<const void> storage;  // Of a row that was made for one batch, as a masked one is.
  std::span<const float> weights;       // Of each label's loss. Left out, they are 1.
  bool shifted = false;                 // Each label already stands beside the token that predicts it.
};

// Rows packed into at most the sequence length. They never see each other, and each starts at position 0.
using Sequence = std::vector<Row>;

}  // namespace spillway
