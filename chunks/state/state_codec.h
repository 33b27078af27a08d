#pragma once

// How master weights and moments are stored. Host and device share this code, and so its bits.

#include <algorithm>
#include <array>
#include <cstddef>
#include <type_traits>

#include "chunks/state/state_format.h"
#include "runtime/base/random.h"

namespace spillway {

template <Master kMaster>
struct MasterCodec {
  static constexpr bool kHasExtra = kMaster == Master::kSplitBf16 || kMaster == Master::kFp16Copy;
  static constexpr bool kIsBf16 = kMaster == Master::kSplitBf16 || kMaster == Master::kBf16Only;
  using Weight = std::conditional_t<kMaster == Master::kFp32, float, std::conditional_t<kIsBf16, Bf16, Fp16>>;
  using Extra = std::conditional_t<kMaster == Master::kSplitBf16, int16_t, float>;

  // `extra` is not touched where the format has none.
  SPILLWAY_INLINE static float load(const Weight* weight, const Extra* extra, int64_t i) {
    if constexpr (kMaster == Master::kSplitBf16) {
      return float_from((uint32_t{weight[i].bits} << 16) + static_cast<uint32_t>(int32_t{extra[i]}));
    } else if constexpr (kMaster == Master::kFp16Copy) {
      return extra[i];
    } else {
      return widen(weight[i]);
    }
  }

  // Without a master, 0x8000 for `random` rounds bf16 to nearest, and 0x1000 does so for fp16.
  SPILLWAY_INLINE static void store(float value, uint32_t random, Weight* weight, Extra* extra, int64_t i) {
    if constexpr (kMaster == Master::kSplitBf16) {
      // Halves round away from zero: with ties to even the remainder would need a 17th bit.
      weight[i].bits = static_cast<uint16_t>((bits_of(value) + 0x8000U) >> 16);
      extra[i] = static_cast<int16_t>(bits_of(value));
    } else if constexpr (kMaster == Master::kFp16Copy) {
      weight[i] = narrow<Fp16>(value);
      extra[i] = value;
    } else {
      weight[i] = narrow_randomly<Weight>(value, random);
    }
  }
};

template <class Body>
inline void with_master(Master master, const Body& body) {
  switch (master) {
    case Master::kFp32:
      return body(MasterCodec<Master::kFp32>{});
    case Master::kSplitBf16:
      return body(MasterCodec<Master::kSplitBf16>{});
    case Master::kFp16Copy:
      return body(MasterCodec<Master::kFp16Copy>{});
    case Master::kBf16Only:
      return body(MasterCodec<Master::kBf16Only>{});
    case Master::kFp16Only:
      return body(MasterCodec<Master::kFp16Only>{});
  }
}

// An int8 moment is a float with three bits of mantissa, counted down from the largest of its block. A block's scale is
// thus a whole number of codes, and a value that does not change is never rounded again. The first moment has a sign
// and reaches 16 binary orders below the top, then becomes 0. The second reaches 32 below, and stays there instead of
// becoming 0, so that the step it divides can only get smaller.
//
// It is coded from the float's upper half, since vector units take twice as many of those at once.
template <int kMoment>
struct Int8Codec {
  static constexpr int16_t kSpan = kMoment == 0 ? 127 : 255;

  // Its exponent and three bits of mantissa are rounded stochastically, by 16 random bits.
  SPILLWAY_INLINE static Bf16 upper_half(float value, uint32_t random) {
    return {static_cast<uint16_t>((bits_of(value) + ((random & 0xffffU) << 4)) >> 16)};
  }

  // Returns the block's top.
  SPILLWAY_INLINE static uint16_t pack(const Bf16* __restrict halves, int count, uint8_t* __restrict bytes) {
    uint16_t largest = 0;
    for (int i = 0; i < count; ++i) largest = std::max<uint16_t>(largest, halves[i].bits & 0x7fffU);
    const auto drop = static_cast<int16_t>(kSpan - (largest >> 4));
    for (int i = 0; i < count; ++i) {
      const auto code = static_cast<int16_t>((halves[i].bits & 0x7fffU) >> 4);
      const int16_t relative = code == 0 ? int16_t{0} : std::max<int16_t>(static_cast<int16_t>(code + drop), kMoment);
      const uint16_t sign = kMoment == 0 && relative != 0 ? halves[i].bits >> 8 & 0x80U : 0U;
      bytes[i] = static_cast<uint8_t>(relative | sign);
    }
    return largest >> 4;
  }

  SPILLWAY_INLINE static void unpack(const uint8_t* __restrict bytes, uint16_t top, int count,
                                     Bf16* __restrict halves) {
    const auto lift = static_cast<uint16_t>(top - kSpan);
    for (int i = 0; i < count; ++i) {
      const uint16_t byte = bytes[i];
      const uint16_t relative = byte & kSpan;
      const auto half = static_cast<uint16_t>((relative + lift) << 4 | (byte - relative) << 8);
      halves[i].bits = relative == 0 ? uint16_t{0} : half;
    }
  }
};

// One moment of a run of elements that starts at a block's start.
struct MomentPlane {
  std::byte* values = nullptr;
  uint16_t* tops = nullptr;

  template <class T>
  SPILLWAY_INLINE T* from(int64_t first) const {
    return reinterpret_cast<T*>(values) + first;
  }
};

// Decodes `count` elements, at most a block, from element `first`, which starts a block.
template <int kMoment>
void load_moments(Moments format, MomentPlane plane, int64_t first, int count, float* out) {
  if (format == Moments::kFp32) return void(std::copy_n(plane.from<float>(first), count, out));
  std::array<Bf16, kBlockElements> block;
  if (format == Moments::kInt8)
    Int8Codec<kMoment>::unpack(plane.from<uint8_t>(first), plane.tops[first / kBlockElements], count, block.data());
  const Bf16* halves = format == Moments::kInt8 ? block.data() : plane.from<Bf16>(first);
  for (int i = 0; i < count; ++i) out[i] = widen(halves[i]);
}

// The first moment rounds by the low half of each random word and the second by the high half.
template <Moments kFormat, int kMoment>
SPILLWAY_INLINE Bf16 rounded_moment(float value, uint32_t random) {
  random >>= 16 * kMoment;
  return kFormat == Moments::kInt8 ? Int8Codec<kMoment>::upper_half(value, random)
                                   : narrow_randomly<Bf16>(value, random);
}

// The reverse of load_moments, rounding to nearest.
template <int kMoment>
void store_moments(Moments format, MomentPlane plane, int64_t first, int count, const float* in) {
  constexpr uint32_t kHalves = 0x80008000U;
  if (format == Moments::kInt8) {
    std::array<Bf16, kBlockElements> block;
    for (int i = 0; i < count; ++i) block[i] = rounded_moment<Moments::kInt8, kMoment>(in[i], kHalves);
    plane.tops[first / kBlockElements] = Int8Codec<kMoment>::pack(block.data(), count, plane.from<uint8_t>(first));
  } else if (format == Moments::kBf16) {
    for (int i = 0; i < count; ++i)
      plane.from<Bf16>(first)[i] = rounded_moment<Moments::kBf16, kMoment>(in[i], kHalves);
  } else {
    std::copy_n(in, count, plane.from<float>(first));
  }
}

}  // namespace spillway
