#pragma once

#include <cuda_runtime_api.h>

#include "runtime/base/matrix.h"

namespace spillway {

// Row i of `to` gets row rows[i] of `from`, or zeros if that is negative. Without `rows` it gets row i.
void copy_rows(Matrix from, const int32_t* rows, Matrix to, cudaStream_t stream);

}  // namespace spillway
