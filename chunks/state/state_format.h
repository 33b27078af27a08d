#pragma once

#include <array>
#include <cstdint>

#include "runtime/base/dtype.h"

namespace spillway {

// Tensors start at multiples of this many elements in their chunk, and int8 moments share an exponent over as many.
constexpr int64_t kBlockElements = 256;

// How the exact value of a weight is held.
enum class Master : uint8_t {
  kFp32,       // The working weight is exact.
  kSplitBf16,  // A bf16 working weight, and the other 16 bits beside the moments.
  kFp16Copy,   // An fp16 working weight, and a whole fp32 value beside the moments.
  kBf16Only,   // No master: updates round stochastically.
  kFp16Only,
};

enum class Moments : uint8_t { kNone, kFp32, kBf16, kInt8 };

struct StateFormat {
  DType weights = DType::kFp32;
  DType gradients = DType::kFp32;
  bool master_weights = true;
  Moments moments = Moments::kFp32;

  constexpr Master master() const {
    if (weights == DType::kFp32) return Master::kFp32;
    if (weights == DType::kBf16) return master_weights ? Master::kSplitBf16 : Master::kBf16Only;
    return master_weights ? Master::kFp16Copy : Master::kFp16Only;
  }

  constexpr int64_t extra_size() const {
    return master() == Master::kSplitBf16 ? 2 : (master() == Master::kFp16Copy ? 4 : 0);
  }

  constexpr int64_t moment_size() const {
    return moments == Moments::kFp32 ? 4 : (moments == Moments::kBf16 ? 2 : (moments == Moments::kInt8 ? 1 : 0));
  }
};

// The optimizer state of a slice is one run of bytes, so that it moves in one copy. These are the offsets of its
// planes.
struct StatePlanes {
  // `elements` is a multiple of kBlockElements.
  constexpr StatePlanes(const StateFormat& format, int64_t elements)
      : moments{elements * format.extra_size(), elements * (format.extra_size() + format.moment_size())},
        tops{moments[1] + elements * format.moment_size(),
             moments[1] + elements * format.moment_size() + top_bytes(format, elements)},
        bytes(tops[1] + top_bytes(format, elements)) {}

  static constexpr int64_t top_bytes(const StateFormat& format, int64_t elements) {
    return format.moments == Moments::kInt8 ? elements / kBlockElements * 2 : 0;
  }

  int64_t extra = 0;  // What the master has beyond the working weight.
  std::array<int64_t, 2> moments;
  std::array<int64_t, 2> tops;  // With int8 moments, the largest code of each block.
  int64_t bytes;
};

}  // namespace spillway
