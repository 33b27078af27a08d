#pragma once

#include <cstdint>

#include "runtime/base/numeric.h"

namespace spillway {

// Counter-based random numbers: a function of a key and an index, so they do not depend on who draws them or when.
struct RandomKey {
  uint64_t value = 0;

  // An independent key for a seed, a tensor, a step or a purpose.
  SPILLWAY_INLINE RandomKey with(uint64_t word) const {
    uint64_t x = value + (word + 1) * 0x9e3779b97f4a7c15ULL;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return {x ^ (x >> 31)};
  }

  // Only 32-bit arithmetic, which vector units and GPUs do at full rate.
  SPILLWAY_INLINE uint32_t bits(uint32_t index) const {
    uint32_t x = (index ^ static_cast<uint32_t>(value)) * 0x9e3779b1U;
    x = ((x ^ (x >> 16)) + static_cast<uint32_t>(value >> 32)) * 0x85ebca6bU;
    x = (x ^ (x >> 15)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  }
};

}  // namespace spillway
