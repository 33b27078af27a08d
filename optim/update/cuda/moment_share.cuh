#pragma once

// One thread's elements of one moment, from their stored form and back.

#include "chunks/state/state_codec.h"
#include "runtime/cuda/vectors.cuh"

namespace spillway {

template <class T>
using Eight = Vector<T, kWide>;

template <Moments kFormat, int kMoment>
class MomentShare {
 public:
  __device__ MomentShare(MomentPlane plane, int64_t first) : home_(reinterpret_cast<Stored*>(plane.values) + first) {}

  __device__ void load(float (&values)[kWide]) const {
    const auto stored = Eight<Stored>::load(home_);
    for (int i = 0; i < kWide; ++i) values[i] = stored[i];
  }

  __device__ void store(const float (&values)[kWide], const uint32_t (&random)[kWide]) const {
    Eight<Stored> stored;
    for (int i = 0; i < kWide; ++i) stored.at[i] = narrow_randomly<Stored>(values[i], random[i] >> (16 * kMoment));
    stored.store(home_);
  }

 private:
  using Stored = std::conditional_t<kFormat == Moments::kFp32, float, Bf16>;
  Stored* home_;
};

// Int8Codec's bits, worked out for two elements at a time in the halves of a word. One at a time, the integer units
// take longer than the memory does.
template <int kMoment>
class MomentShare<Moments::kInt8, kMoment> {
 public:
  static_assert(32 * kWide == kBlockElements, "a warp holds one block");

  __device__ MomentShare(MomentPlane plane, int64_t first)
      : home_(reinterpret_cast<uint2*>(plane.values + first)), top_(plane.tops + first / kBlockElements) {}

  __device__ void load(float (&values)[kWide]) const {
    const uint2 stored = *home_;
    const uint32_t lift = static_cast<uint32_t>(*top_ - kSpan) << 4;
    for (int i = 0; i < kWide; i += 2) {
      const uint32_t bytes = __byte_perm(i < 4 ? stored.x : stored.y, 0, i % 4 == 0 ? 0x4140 : 0x4342);
      const uint32_t relative = kMoment == 0 ? bytes & kSpan * kOnes : bytes;
      const uint32_t upper_halves = relative * 16 + nonzero(relative) * lift + (bytes - relative) * 256;
      values[i] = float_from(upper_halves << 16);
      values[i + 1] = float_from(upper_halves & 0xffff0000U);
    }
  }

  __device__ void store(const float (&values)[kWide], const uint32_t (&random)[kWide]) const {
    const auto rounded = [&](int i) { return bits_of(values[i]) + (random[i] >> (16 * kMoment) & 0xffffU) * 16; };
    uint32_t upper_halves[kPairs], codes[kPairs], bytes[kPairs];
    for (int i = 0; i < kPairs; ++i) {
      upper_halves[i] = __byte_perm(rounded(2 * i), rounded(2 * i + 1), 0x7632);
      codes[i] = upper_halves[i] >> 4 & 0x7ffU * kOnes;
    }
    const uint32_t tops = __vmaxu2(__vimax3_u16x2(codes[0], codes[1], codes[2]), codes[3]);
    const uint32_t top = __reduce_max_sync(~0U, max(tops >> 16, tops & 0xffffU));
    __syncwarp();  // Every lane has read the old top.
    if (threadIdx.x % 32 == 0) *top_ = static_cast<uint16_t>(top);
    const uint32_t drop = __byte_perm(kSpan - top, 0, 0x1010);
    for (int i = 0; i < kPairs; ++i) {
      bytes[i] = __vminu2(__viaddmax_s16x2(codes[i], drop, kMoment * kOnes), nonzero(codes[i]) * kSpan);
      if constexpr (kMoment == 0) bytes[i] |= upper_halves[i] >> 8 & nonzero(bytes[i]) * 0x80U;
    }
    *home_ = {__byte_perm(bytes[0], bytes[1], 0x6420), __byte_perm(bytes[2], bytes[3], 0x6420)};
  }

 private:
  static constexpr int kPairs = kWide / 2;
  static constexpr uint32_t kOnes = 0x00010001;
  static constexpr uint32_t kSpan = Int8Codec<kMoment>::kSpan;

  __device__ static uint32_t nonzero(uint32_t halves) { return __vminu2(halves, kOnes); }

  uint2* home_;
  uint16_t* top_;
};

}  // namespace spillway
