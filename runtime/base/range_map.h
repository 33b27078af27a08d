#pragma once

#include <cstdint>
#include <iterator>
#include <map>

namespace spillway {

// A value for every address from 0 up, stored by ranges.
template <class T>
class RangeMap {
 public:
  RangeMap() { ranges_.emplace(0, T{}); }

  // Calls body(begin, end, value&) for each range within [begin, end), splitting those that reach outside.
  template <class Body>
  void visit(int64_t begin, int64_t end, const Body& body) {
    const auto last = split(end);
    for (auto range = split(begin); range != last; ++range) body(range->first, std::next(range)->first, range->second);
  }

  void assign(int64_t begin, int64_t end, const T& value) {
    if (begin == end) return;
    const auto last = split(end);
    const auto first = split(begin);
    first->second = value;
    ranges_.erase(std::next(first), last);
  }

 private:
  auto split(int64_t at) {
    const auto after = ranges_.upper_bound(at);
    const auto holder = std::prev(after);
    return holder->first == at ? holder : ranges_.emplace_hint(after, at, holder->second);
  }

  std::map<int64_t, T> ranges_;
};

}  // namespace spillway
