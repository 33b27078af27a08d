#include "chunks/layout/chunk_size.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/numeric.h"

namespace spillway {
namespace {

std::vector<int64_t> without_outliers(std::span<const int64_t> sizes) {
  const auto count = static_cast<double>(sizes.size());
  double mean = 0;
  for (const int64_t size : sizes) mean += static_cast<double>(size);
  mean /= count;
  double variance = 0;
  for (const int64_t size : sizes) variance += std::pow(static_cast<double>(size) - mean, 2) / count;
  std::vector<int64_t> kept(sizes.begin(), sizes.end());
  std::erase_if(kept, [&](int64_t size) { return static_cast<double>(size) > mean + 3 * std::sqrt(variance); });
  return kept;
}

}  // namespace

int64_t chunk_waste(std::span<const int64_t> tensor_sizes, int64_t chunk_size) {
  int64_t waste = 0;
  int64_t room = 0;
  for (const int64_t size : tensor_sizes) {
    if (size > room) {
      waste += room;
      room = std::max(chunk_size, size);
    }
    room -= size;
  }
  return waste + room;
}

ChunkSize search_chunk_size(std::span<const int64_t> tensor_sizes, const ChunkSearch& search) {
  constexpr int64_t kMostCandidates = int64_t{1} << 22;
  if (tensor_sizes.empty()) refuse("a chunk size cannot be searched without tensors");
  if (search.interval < 1 || search.range.value_or(0) < 0 ||
      search.range.value_or(0) / search.interval > kMostCandidates) {
    refuse("the chunk search needs an interval of at least 1, and a range of at most {} intervals", kMostCandidates);
  }
  const std::vector<int64_t> sizes = without_outliers(tensor_sizes);
  const int64_t start = round_up(std::max(search.minimum, std::ranges::max(sizes)), search.interval);
  const int64_t range = search.range.value_or(std::min(start, int64_t{1} << 25));
  ChunkSize best{start, chunk_waste(sizes, start)};
  for (int64_t size = start + search.interval; size <= start + range; size += search.interval) {
    if (const int64_t waste = chunk_waste(sizes, size); waste < best.waste) best = {size, waste};
  }
  best.elements = round_up(best.elements, search.group_size);
  best.waste = chunk_waste(sizes, best.elements);
  return best;
}

}  // namespace spillway
