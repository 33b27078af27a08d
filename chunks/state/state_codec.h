#pragma once

// How master weights and moments are stored. Host and device share this code, and so its bits.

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
template <int kMoment>
struct Int8Codec {
  static constexpr int32_t kSpan = kMoment == 0 ? 127 : 255;

  // The exponent and three bits of mantissa, rounded stochastically by 16 random bits.
  SPILLWAY_INLINE static int32_t code(float value, uint32_t random) {
    return static_cast<int32_t>(((bits_of(value) & 0x7fffffffU) + ((random & 0xffffU) << 4)) >> 20);
  }

  SPILLWAY_INLINE static uint8_t pack(float value, int32_t code, int32_t top) {
    const int32_t least = kMoment == 1 && code > 0 ? 1 : 0;
    const int32_t relative = code - top + kSpan;
    const uint32_t sign = kMoment == 0 ? (bits_of(value) >> 24) & 0x80U : 0U;
    return static_cast<uint8_t>(relative > least && code > 0 ? relative | sign : least);
  }

  SPILLWAY_INLINE static float unpack(uint8_t byte, int32_t top) {
    const int32_t relative = byte & kSpan;
    const uint32_t sign = kMoment == 0 ? (byte & 0x80U) << 24 : 0U;
    return float_from(relative == 0 ? 0U : static_cast<uint32_t>(relative + top - kSpan) << 20 | sign);
  }
};

// One moment of a run of elements that starts at a block's start.
struct MomentPlane {
  std::byte* values = nullptr;
  uint16_t* tops = nullptr;
};

// Decodes `count` elements, at most a block, from element `first`, which starts a block.
template <int kMoment>
SPILLWAY_INLINE void load_moments(Moments format, MomentPlane plane, int64_t first, int count, float* __restrict out) {
  if (format == Moments::kInt8) {
    const int32_t top = plane.tops[first / kBlockElements];
    const auto* bytes = reinterpret_cast<const uint8_t*>(plane.values) + first;
    for (int i = 0; i < count; ++i) out[i] = Int8Codec<kMoment>::unpack(bytes[i], top);
  } else if (format == Moments::kBf16) {
    for (int i = 0; i < count; ++i) out[i] = widen(reinterpret_cast<const Bf16*>(plane.values)[first + i]);
  } else {
    for (int i = 0; i < count; ++i) out[i] = reinterpret_cast<const float*>(plane.values)[first + i];
  }
}

// The reverse. The first moment rounds by the low half of each random word and the second by the high half.
template <int kMoment>
SPILLWAY_INLINE void store_moments(Moments format, MomentPlane plane, int64_t first, int count,
                                   const float* __restrict in, const uint32_t* __restrict random) {
  constexpr int kShift = 16 * kMoment;
  if (format == Moments::kInt8) {
    using Codec = Int8Codec<kMoment>;
    int32_t top = 0;
    for (int i = 0; i < count; ++i) {
      const int32_t code = Codec::code(in[i], random[i] >> kShift);
      top = code > top ? code : top;
    }
    plane.tops[first / kBlockElements] = static_cast<uint16_t>(top);
    auto* __restrict bytes = reinterpret_cast<uint8_t*>(plane.values) + first;
    for (int i = 0; i < count; ++i) bytes[i] = Codec::pack(in[i], Codec::code(in[i], random[i] >> kShift), top);
  } else if (format == Moments::kBf16) {
    auto* __restrict out = reinterpret_cast<Bf16*>(plane.values) + first;
    for (int i = 0; i < count; ++i) out[i] = narrow_randomly<Bf16>(in[i], random[i] >> kShift);
  } else {
    for (int i = 0; i < count; ++i) reinterpret_cast<float*>(plane.values)[first + i] = in[i];
  }
}

}  // namespace spillway
