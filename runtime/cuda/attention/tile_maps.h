#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "runtime/cuda/attention/problem.h"

namespace spillway::attention {

// Hopper's products read a tile as panels of this many columns.
constexpr int kPanelWidth = 64;
constexpr int kPanelRowBytes = 2 * kPanelWidth;

// Tells Hopper's copy engine how to find tiles in a matrix of heads, by their first token and panel.
class TileMaps {
 public:
  TileMaps();

  // A tile that reaches beyond its row gets the next row's tokens, which the mask leaves out, and zeros after the last.
  CUtensorMap of(const Problem& problem, const Heads& matrix, int heads, int tile_tokens) const;

 private:
  PFN_cuTensorMapEncodeTiled_v12000 encode_ = nullptr;
};

}  // namespace spillway::attention
