#pragma once

#include <cstdint>

namespace spillway {

// The rows of a micro-batch.
struct RowStarts {
  const int32_t* starts = nullptr;  // In device memory, with the end of the last row.
  int64_t rows = 0;
  int64_t longest = 0;
};

}  // namespace spillway
