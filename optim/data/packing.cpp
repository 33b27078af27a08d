#include "optim/data/packing.h"

#include <map>
#include <numeric>

#include "optim/data/shuffle.h"

namespace spillway {

Packing one_row_each(int64_t rows) {
  Packing packing{std::vector<uint32_t>(rows), std::vector<uint32_t>(rows + 1)};
  std::iota(packing.rows.begin(), packing.rows.end(), 0);
  std::iota(packing.starts.begin(), packing.starts.end(), 0);
  return packing;
}

Packing pack_in_order(std::span<const int32_t> lengths, int64_t seq_len) {
  Packing packing;
  int64_t used = 0;
  for (uint32_t row = 0; row < lengths.size(); ++row) {
    if (used + lengths[row] > seq_len) {
      packing.starts.push_back(row);
      used = 0;
    }
    packing.rows.push_back(row);
    used += lengths[row];
  }
  if (!lengths.empty()) packing.starts.push_back(lengths.size());
  return packing;
}

// Best fit, in random order. Sorting by length would pack slightly tighter, but would put like rows together.
Packing pack_shuffled(std::span<const int32_t> lengths, int64_t seq_len, uint64_t seed) {
  constexpr size_t kMostOpen = 1024;
  Packing packing;
  packing.rows.reserve(lengths.size());
  std::multimap<int64_t, std::vector<uint32_t>> open;  // By room left. The standard fixes the order of equal keys.
  const auto close_fullest = [&] {
    const std::vector<uint32_t>& rows = open.begin()->second;
    packing.rows.insert(packing.rows.end(), rows.begin(), rows.end());
    packing.starts.push_back(packing.rows.size());
    open.erase(open.begin());
  };

  const data::Permutation order(lengths.size(), data::key_for(data::Draw::kPacking, seed));
  for (size_t i = 0; i < lengths.size(); ++i) {
    const auto row = static_cast<uint32_t>(order(i));
    auto best = open.lower_bound(lengths[row]);
    if (best == open.end()) best = open.emplace(seq_len, std::vector<uint32_t>());
    auto sequence = open.extract(best);
    sequence.key() -= lengths[row];
    sequence.mapped().push_back(row);
    open.insert(std::move(sequence));
    if (open.size() > kMostOpen) close_fullest();
  }
  while (!open.empty()) close_fullest();
  return packing;
}

}  // namespace spillway
