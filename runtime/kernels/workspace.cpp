#include "runtime/kernels/workspace.h"

#include "runtime/base/error.h"

namespace spillway {

Matrix Workspace::take(DType type, int64_t rows, int64_t cols) {
  const auto bytes = static_cast<size_t>(bytes_for(type, rows, cols));
  if (bytes > rest_.size()) fail("a kernel needs {} bytes of workspace, but only {} were planned", bytes, rest_.size());
  const Matrix matrix{rest_.data(), type, rows, cols};
  rest_ = rest_.subspan(bytes);
  return matrix;
}

}  // namespace spillway
