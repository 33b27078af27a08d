#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace spillway {

// The blocks that were used last. Threads read ranges smaller than a block and not aligned with it, and with this each
// block still comes from the disk, and is verified, once.
class BlockCache {
 public:
  using Key = std::pair<size_t, int64_t>;  // A piece and one of its blocks.
  using Bytes = std::vector<std::byte>;

  // Calls `fill` if the block is not here. Others who want it meanwhile wait.
  std::shared_ptr<const Bytes> get(Key key, const std::function<void(Bytes&)>& fill);

 private:
  struct Block {
    Key key;
    std::mutex mutex;
    bool filled = false;
    Bytes bytes;
  };

  std::shared_ptr<Block> find_or_add(Key key);

  std::mutex mutex_;
  std::deque<std::shared_ptr<Block>> blocks_;  // The latest first.
};

}  // namespace spillway
