#include "chunks/checkpoint/block_cache.h"

#include <algorithm>

namespace spillway {
namespace {

constexpr size_t kMostBlocks = 48;  // Three times what the chunk manager loads at once.

}  // namespace

std::shared_ptr<BlockCache::Block> BlockCache::find_or_add(Key key) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Block> block;
  if (const auto found = std::ranges::find(blocks_, key, &Block::key); found != blocks_.end()) {
    block = *found;
    blocks_.erase(found);
  } else {
    block = std::make_shared<Block>();
    block->key = key;
    if (blocks_.size() == kMostBlocks) blocks_.pop_back();
  }
  blocks_.push_front(block);
  return block;
}

std::shared_ptr<const BlockCache::Bytes> BlockCache::get(Key key, const std::function<void(Bytes&)>& fill) {
  const std::shared_ptr<Block> block = find_or_add(key);
  const std::lock_guard lock(block->mutex);
  if (!block->filled) fill(block->bytes);
  block->filled = true;
  return {block, &block->bytes};
}

}  // namespace spillway
