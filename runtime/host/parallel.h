#pragma once

#include <cstdint>
#include <memory>

namespace spillway {

namespace detail {
using BlockBody = void (*)(const void* body, int64_t begin, int64_t end);
void for_each_block(int64_t count, int64_t block, BlockBody call, const void* body);
}  // namespace detail

// Calls body(begin, end) for [0, block), [block, 2 * block) and so on up to `count`, on oneTBB's threads. The blocks do
// not depend on the number of threads, so neither does a result that is summed block by block.
template <class Body>
void parallel_blocks(int64_t count, int64_t block, const Body& body) {
  const auto call = [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  detail::for_each_block(count, block, call, &body);
}

// While it lives, parallel loops use at most this many threads. oneTBB by itself does not see a cgroup's CPU quota.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads);

 private:
  std::shared_ptr<void> control_;
};

}  // namespace spillway
