#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spillway {

// Sequence s holds rows[starts[s]] up to, but not including, rows[starts[s + 1]].
struct Packing {
  std::vector<uint32_t> rows;
  std::vector<uint32_t> starts{0};

  int64_t sequences() const { return static_cast<int64_t>(starts.size()) - 1; }
};

// Each takes the rows' lengths, none above `seq_len`, and never splits a row.
Packing one_row_each(int64_t rows);
Packing pack_in_order(std::span<const int32_t> lengths, int64_t seq_len);
Packing pack_shuffled(std::span<const int32_t> lengths, int64_t seq_len, uint64_t seed);

}  // namespace spillway
