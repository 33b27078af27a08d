#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "models/hf/shards.h"

namespace spillway {

// Reads matrices that are stored with their sides exchanged. A few rows are a few bytes of every stored row, so it
// keeps the last two matrices whole. Several threads may read at once.
class TransposedReader {
 public:
  // Of the matrix that starts at element `start` of a tensor of F32, BF16 or F16, whose last two sides are its own.
  void read(const ShardTensor& tensor, int64_t start, int64_t first, std::span<float> out) const;

 private:
  struct Held {
    const StoredTensor* tensor = nullptr;
    int64_t start = 0;
    std::shared_ptr<const std::vector<std::byte>> bytes;
  };

  std::shared_ptr<const std::vector<std::byte>> bytes_of(const ShardTensor& tensor, int64_t start, int64_t width) const;

  mutable std::mutex mutex_;
  mutable std::array<Held, 2> held_;  // The later one first.
};

}  // namespace spillway
