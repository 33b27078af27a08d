#pragma once

#include <cuda_runtime_api.h>

#include "runtime/kernels/attention.h"

namespace spillway {

// What cuDNN reads to find packed rows: their lengths, and where each starts in tensors of four widths.
struct RowTables {
  static constexpr int kWidths = 4;

  int64_t offsets[kWidths][kMostRowsAPiece + 2];  // NOLINT(modernize-avoid-c-arrays): kernels write it.
  int32_t lengths[kMostRowsAPiece];               // NOLINT(modernize-avoid-c-arrays)
};

enum RowWidth : uint8_t { kQkvWidth, kQueryWidth, kKeyWidth, kHeadCount };

// Rows beyond the piece's own get length 0.
void write_row_tables(const AttentionPiece& piece, RowTables* tables, cudaStream_t stream);

}  // namespace spillway
