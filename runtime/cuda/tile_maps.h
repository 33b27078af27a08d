#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "runtime/base/matrix.h"

namespace spillway::mma {

// Hopper's products read a tile as panels of this many columns.
constexpr int kPanelWidth = 64;
constexpr int kPanelRowBytes = 2 * kPanelWidth;

// Tells Hopper's copy engine how to find tiles in a 16-bit matrix of whole panels, by their first row and panel.
class TileMaps {
 public:
  TileMaps();

  // A tile has zeros where it reaches beyond the matrix.
  CUtensorMap of(const Matrix& matrix, int tile_rows, int tile_panels) const;

 private:
  PFN_cuTensorMapEncodeTiled_v12000 encode_ = nullptr;
};

}  // namespace spillway::mma
