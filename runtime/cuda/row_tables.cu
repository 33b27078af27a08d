#include <bit>

#include "runtime/cuda/check.h"
#include "runtime/cuda/row_tables.h"

namespace spillway {
namespace {

struct Strides {
  int64_t of[RowTables::kTensors];
};

__global__ void row_tables_kernel(const int32_t* starts, int rows, Strides strides, RowTables* tables) {
  const int row = threadIdx.x;
  const int64_t start = starts[min(row, rows)] - starts[0];
  for (int i = 0; i < RowTables::kTensors; ++i) tables->offsets[i][row] = start * strides.of[i];
  if (row < kMostRowsAPiece) tables->lengths[row] = row < rows ? starts[row + 1] - starts[row] : 0;
}

}  // namespace

void write_row_tables(const AttentionPiece& piece, const TokenStrides& strides, RowTables* tables,
                      cudaStream_t stream) {
  row_tables_kernel<<<1, kMostRowsAPiece + 1, 0, stream>>>(
      piece.device_row_starts, static_cast<int>(piece.row_starts.size() - 1), std::bit_cast<Strides>(strides), tables);
  check_launch("row tables");
}

}  // namespace spillway
