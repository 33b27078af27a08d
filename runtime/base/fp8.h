#pragma once

// The 8-bit floats of fp8 products. Host and device code share these functions, and so their bits.

#include <cstdint>

#include "runtime/base/codes.h"

namespace spillway {

// e4m3 is for weights and activations. Gradients take e5m2, for its range.
enum class Fp8Format : uint8_t { kE4m3, kE5m2 };

// The nearest value, ties to even, of a float format with so many bits of mantissa and that least normal value.
template <int kMantissa, int kLeastExponent>
SPILLWAY_INLINE uint32_t magnitude_code(float value, uint32_t largest) {
  constexpr uint32_t kDropped = 23 - kMantissa;
  constexpr uint32_t kLeastNormal = (127 + kLeastExponent) << 23;
  constexpr uint32_t kLift = kLeastNormal + (kDropped << 23);  // Adding it rounds to the spacing of subnormals.
  const uint32_t bits = bits_of(value) & 0x7fffffffU;
  const uint32_t subnormal = bits_of(float_from(bits) + float_from(kLift)) - kLift;
  const uint32_t normal =
      (bits - kLeastNormal + (1U << 23) + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U)) >> kDropped;
  const uint32_t code = bits < kLeastNormal ? subnormal : normal;
  return code < largest ? code : largest;
}

SPILLWAY_INLINE uint8_t fp8_code(Fp8Format format, float value) {
  const uint32_t magnitude =
      format == Fp8Format::kE4m3 ? magnitude_code<3, -6>(value, 0x7e) : magnitude_code<2, -14>(value, 0x7b);
  return static_cast<uint8_t>(magnitude | (bits_of(value) >> 31 << 7));
}

SPILLWAY_INLINE float fp8_value(Fp8Format format, uint8_t code) {
  return format == Fp8Format::kE4m3 ? e4m3_value(code) : widen(Fp16{static_cast<uint16_t>(code << 8)});
}

SPILLWAY_INLINE float power_of_two(int exponent) { return float_from(static_cast<uint32_t>(127 + exponent) << 23); }

// A tensor's scale is the least power of two that holds its largest magnitude, given as an fp32's bits. e5m2 has range
// to spare, and takes a power of 16, which changes less often. The floor keeps a product of two scales normal.
SPILLWAY_INLINE int fp8_exponent(Fp8Format format, uint32_t largest) {
  const int above = static_cast<int>((largest + 0x1fffffU) >> 23) - 127;  // The largest codes are 1.75 * 2^8 and 2^15.
  const int exponent = format == Fp8Format::kE4m3 ? above - 8 : (above - 15 + 3) & ~3;
  return exponent < -60 ? -60 : exponent;
}

// NaN for a tensor that is not finite, so that its products are not either.
SPILLWAY_INLINE float fp8_scale(Fp8Format format, uint32_t largest) {
  return largest < 0x7f800000U ? power_of_two(fp8_exponent(format, largest)) : float_from(0x7fc00000U);
}

}  // namespace spillway
