#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// Integer arithmetic only: std::shuffle and the standard distributions differ from one library to the next.
namespace spillway::data {

// Random bits for a counter under a key: SplitMix64's output function.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Keeps the orders that come from one seed unrelated.
enum class Draw : uint64_t { kPacking, kEpoch, kHoldOut, kTokens, kMasks, kShare };

constexpr uint64_t key_for(Draw draw, uint64_t seed) { return random_bits(seed, static_cast<uint64_t>(draw)); }

// A random order of [0, size) that takes no memory: a Feistel network over a power of two, applied again until the
// result is in range.
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t key)
      : size_(size), key_(key), half_bits_(std::max(4, static_cast<int>(std::bit_width(size) + 1) / 2)) {}

  uint64_t operator()(uint64_t index) const {
    constexpr int kRounds = 8;
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    do {
      for (int round = 0; round < kRounds; ++round) {
        const uint64_t low = index & mask;
        const uint64_t high = index >> half_bits_;
        index = low << half_bits_ | (high ^ (random_bits(key_, low * kRounds + round) & mask));
      }
    } while (index >= size_);
    return index;
  }

 private:
  uint64_t size_;
  uint64_t key_;
  int half_bits_;
};

}  // namespace spillway::data
