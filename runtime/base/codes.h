#pragma once

// What the codes of an Encoding stand for. Host and device code share these functions, and so their bits. A weight is
// its code's value times its group's scale, in fp32, and then rounded to the nearest of the encoding's type.

#include <cstddef>
#include <cstdint>

#include "runtime/base/encoding.h"

namespace spillway {

// A kernel should copy the sixteen values to registers or shared memory first.
SPILLWAY_INLINE constexpr float nf4_value(uint32_t code) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array cannot be indexed in device code.
  constexpr float kValues[] = {-1.0F,
                               -0.6961928009986877F,
                               -0.5250730514526367F,
                               -0.39491748809814453F,
                               -0.28444138169288635F,
                               -0.18477343022823334F,
                               -0.09105003625154495F,
                               0.0F,
                               0.07958029955625534F,
                               0.16093020141124725F,
                               0.24611230194568634F,
                               0.33791524171829224F,
                               0.44070982933044434F,
                               0.5626170039176941F,
                               0.7229568362236023F,
                               1.0F};
  return kValues[code];
}

// These two move the bits to where fp16 has them, subnormals included, and correct the exponent's bias.
SPILLWAY_INLINE float e2m1_value(uint32_t code) {
  return widen(Fp16{static_cast<uint16_t>((code & 8U) << 12 | (code & 7U) << 9)}) * 0x1p14F;
}

// The two codes that mean NaN are refused when a folder is opened.
SPILLWAY_INLINE float e4m3_value(uint32_t code) {
  return widen(Fp16{static_cast<uint16_t>((code & 0x80U) << 8 | (code & 0x7fU) << 7)}) * 0x1p8F;
}

SPILLWAY_INLINE float e8m0_value(uint32_t code) { return float_from(code == 0 ? 0x400000U : code << 23); }

// Of `kCodes`' elements, counted from `blocks`, the start of a block. Of two codes in a byte the low one comes first.
template <Codes kCodes>
struct Coded {
  static constexpr int kBlock = Encoding{.codes = kCodes}.block();
  static constexpr int kGroup = Encoding{.codes = kCodes}.group();
  static constexpr int kCodeBytes = Encoding{.codes = kCodes}.code_bytes();
  static constexpr int kBlockBytes = Encoding{.codes = kCodes}.block_bytes();
  static constexpr int kCodesAByte = kBlock / kCodeBytes;
  static constexpr int kBytesAScale = Encoding::kScaleBytes * kGroup / kBlock;

  static SPILLWAY_INLINE constexpr int64_t code_offset(uint64_t index) {
    return static_cast<int64_t>(index / kBlock * kBlockBytes + index % kBlock / kCodesAByte);
  }

  static SPILLWAY_INLINE constexpr int64_t scale_offset(uint64_t index) {
    return static_cast<int64_t>(index / kBlock * kBlockBytes + kCodeBytes + index % kBlock / kGroup * kBytesAScale);
  }

  static SPILLWAY_INLINE uint32_t code(const std::byte* blocks, uint64_t index) {
    const auto byte = static_cast<uint32_t>(blocks[code_offset(index)]);
    return kCodesAByte == 1 ? byte : (byte >> (index % 2 * 4)) & 15U;
  }

  static SPILLWAY_INLINE float scale(const std::byte* blocks, uint64_t index) {
    const std::byte* at = blocks + scale_offset(index);
    return kCodes == Codes::kMxfp4 ? e8m0_value(static_cast<uint32_t>(*at)) : *reinterpret_cast<const float*>(at);
  }

  static SPILLWAY_INLINE float value(uint32_t code) {
    return kCodes == Codes::kNf4 ? nf4_value(code) : (kCodes == Codes::kFp8 ? e4m3_value(code) : e2m1_value(code));
  }

  template <class T>
  static SPILLWAY_INLINE T element(const std::byte* blocks, uint64_t index) {
    return narrow<T>(value(code(blocks, index)) * scale(blocks, index));
  }
};

// Calls `body` with the Coded of codes that are not plain.
template <class Body>
decltype(auto) with_codes(Codes codes, Body&& body) {
  if (codes == Codes::kNf4) return body(Coded<Codes::kNf4>{});
  if (codes == Codes::kFp8) return body(Coded<Codes::kFp8>{});
  return body(Coded<Codes::kMxfp4>{});
}

}  // namespace spillway
