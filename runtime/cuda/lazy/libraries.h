#pragma once

#include "runtime/host/shared_library.h"

namespace spillway::lazy {

// Each is loaded by the first call, which refuses if it is missing.
const SharedLibrary& cublas_lt();
const SharedLibrary& cudnn();
const SharedLibrary& nccl();

}  // namespace spillway::lazy
