#include "runtime/cuda/check.h"
#include "runtime/cuda/row_tables.h"

namespace spillway {
namespace {

__global__ void row_tables_kernel(const int32_t* starts, int rows, int64_t qkv_width, int64_t query_width,
                                  int64_t key_width, int64_t heads, RowTables* tables) {
  const int row = threadIdx.x;
  const int64_t start = starts[min(row, rows)] - starts[0];
  tables->offsets[kQkvWidth][row] = start * qkv_width;
  tables->offsets[kQueryWidth][row] = start * query_width;
  tables->offsets[kKeyWidth][row] = start * key_width;
  tables->offsets[kHeadCount][row] = start * heads;
  if (row < kMostRowsAPiece) tables->lengths[row] = row < rows ? starts[row + 1] - starts[row] : 0;
}

}  // namespace

void write_row_tables(const AttentionPiece& piece, RowTables* tables, cudaStream_t stream) {
  const AttentionShape& shape = piece.shape;
  row_tables_kernel<<<1, kMostRowsAPiece + 1, 0, stream>>>(
      piece.device_row_starts, static_cast<int>(piece.row_starts.size() - 1), shape.qkv_width(), shape.query_width(),
      shape.key_width(), shape.heads, tables);
  check_launch("row tables");
}

}  // namespace spillway
