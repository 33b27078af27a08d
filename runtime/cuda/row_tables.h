#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "runtime/kernels/attention.h"

namespace spillway {

// What cuDNN reads to find packed rows: their lengths, and where each starts in the queries, keys, values, outputs and
// statistics.
struct RowTables {
  static constexpr int kTensors = 5;

  int64_t offsets[kTensors][kMostRowsAPiece + 2];  // NOLINT(modernize-avoid-c-arrays): kernels write it.
  int32_t lengths[kMostRowsAPiece];                // NOLINT(modernize-avoid-c-arrays)
};

using TokenStrides = std::array<int64_t, RowTables::kTensors>;

// Rows beyond the piece's own get length 0.
void write_row_tables(const AttentionPiece& piece, const TokenStrides& strides, RowTables* tables, cudaStream_t stream);

}  // namespace spillway
