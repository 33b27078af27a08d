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

  // For tiles of one panel, which are found by their first row and column. Rows need only be whole pieces of 16 bytes.
  CUtensorMap of_any_width(const Matrix& matrix, int tile_rows) const;

 private:
  CUtensorMap of_runs(const Matrix& matrix, int64_t run_width, int tile_rows, int tile_panels) const;

  PFN_cuTensorMapEncodeTiled_v12000 encode_ = nullptr;
};

}  // namespace spillway::mma
