#pragma once

#include <span>

#include "runtime/base/matrix.h"

namespace spillway {

constexpr int64_t kAlignment = 256;  // Of every buffer, in bytes.

// Cuts matrices off the front of a workspace.
class Workspace {
 public:
  explicit Workspace(std::span<std::byte> bytes) : rest_(bytes) {}

  static int64_t bytes_for(DType type, int64_t rows, int64_t cols) {
    return round_up(rows * cols * size_of(type), kAlignment);
  }

  Matrix take(DType type, int64_t rows, int64_t cols);
  std::span<std::byte> rest() const { return rest_; }

 private:
  std::span<std::byte> rest_;
};

}  // namespace spillway
