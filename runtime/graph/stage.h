#pragma once

#include <vector>

#include "runtime/graph/autodiff.h"

namespace spillway {

// What crosses the boundary between a stage and its neighbour, in each micro-batch.
struct Boundary {
  std::vector<ValueId> forward;
  std::vector<ValueId> backward;
};

// This rank's blocks of the model. With no pipeline they are all of them.
struct Stage {
  int first_block = 0;
  int end_block = 0;
  Boundary before;
  Boundary after;
  std::vector<bool> holds;  // For each parameter.
  std::vector<bool> tied;   // The first stage and the last both hold it, so their gradients are summed.

  bool has(const Node& node) const { return node.block >= first_block && node.block < end_block; }
};

// Cuts the blocks into stages of about equal work, so the stage with the head gets fewer layers. The first block and
// the last are not layers, and every stage gets at least one that is.
Stage stage_of(const TrainingGraph& graph);

}  // namespace spillway
