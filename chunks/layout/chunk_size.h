#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace spillway {

// All in elements.
struct ChunkSearch {
  std::optional<int64_t> range;  // Left out, as large as the starting size and at most 2^25, which keeps chunks fine.
  int64_t interval = 1024;
  int64_t minimum = 0;
  int64_t group_size = 1;  // The ranks that a chunk is split over.
};

struct ChunkSize {
  int64_t elements = 0;
  int64_t waste = 0;  // What chunks of this size leave unfilled. It costs no memory, since chunks are cut to their use.
};

// Leaves out tensors larger than the mean plus three standard deviations, starts at the largest that remains or the
// minimum, and takes the first size in the range with the least waste when the tensors are packed in order.
ChunkSize search_chunk_size(std::span<const int64_t> tensor_sizes, const ChunkSearch& search);

// The waste of one size. A larger tensor has a chunk to itself, and wastes nothing.
int64_t chunk_waste(std::span<const int64_t> tensor_sizes, int64_t chunk_size);

}  // namespace spillway
