#pragma once

// Number formats. Host and device code share these functions, and so their bits. They select and never branch, which
// lets the compiler vectorise the loops that call them.

#include <cstdint>

#ifdef __CUDACC__
#define SPILLWAY_INLINE __host__ __device__ __forceinline__
#else
#define SPILLWAY_INLINE inline __attribute__((always_inline))
#endif

namespace spillway {

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

template <class T>
SPILLWAY_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

SPILLWAY_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

SPILLWAY_INLINE uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(uint32_t, value);
#endif
}

SPILLWAY_INLINE float float_from(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

SPILLWAY_INLINE float widen(float value) { return value; }

SPILLWAY_INLINE float widen(Bf16 value) { return float_from(uint32_t{value.bits} << 16); }

SPILLWAY_INLINE float widen(Fp16 value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const uint32_t magnitude = value.bits & 0x7fffU;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U);
  const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return float_from((magnitude < 0x400U ? subnormal : normal) | (uint32_t{value.bits} & 0x8000U) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
SPILLWAY_INLINE T narrow(float value);

template <>
SPILLWAY_INLINE float narrow<float>(float value) {
  return value;
}

template <>
SPILLWAY_INLINE Bf16 narrow<Bf16>(float value) {
#ifdef __CUDA_ARCH__
  Bf16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
#else
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fffU : rounded)};
#endif
}

template <>
SPILLWAY_INLINE Fp16 narrow<Fp16>(float value) {
#ifdef __CUDA_ARCH__
  Fp16 rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
#else
  const uint32_t bits = bits_of(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  // Adding one half moves a subnormal result to the low bits, and the addition does the rounding.
  const uint32_t subnormal = bits_of(float_from(magnitude) + 0.5F) - 0x3f000000U;
  const uint32_t normal = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  const uint32_t finite = magnitude < 0x38800000U ? subnormal : normal;
  const uint32_t rounded = (magnitude >= 0x47800000U ? 0x7c00U : finite) | ((bits >> 16) & 0x8000U);
  return {static_cast<uint16_t>(magnitude > 0x7f800000U ? 0x7fffU : rounded)};
#endif
}

// Rounds up with the probability that keeps the mean, by the low 16 bits of `random`.
template <class T>
SPILLWAY_INLINE T narrow_randomly(float value, uint32_t random);

template <>
SPILLWAY_INLINE float narrow_randomly<float>(float value, uint32_t /*random*/) {
  return value;
}

template <>
SPILLWAY_INLINE Bf16 narrow_randomly<Bf16>(float value, uint32_t random) {
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + (random & 0xffffU)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fffU : rounded)};
}

template <>
SPILLWAY_INLINE Fp16 narrow_randomly<Fp16>(float value, uint32_t random) {
  const uint32_t sign = bits_of(value) & 0x80000000U;
  const uint32_t magnitude = bits_of(value) & 0x7fffffffU;
  // Subnormals are spaced like the lowest normal binade, so they are rounded there and moved back.
  const float lift = magnitude < 0x38800000U ? 0x1p-14F : 0.0F;
  const uint32_t lifted = bits_of(float_from(magnitude) + lift);
  const uint32_t rounded = bits_of(float_from((lifted + (random & 0x1fffU)) & ~0x1fffU) - lift);
  return narrow<Fp16>(float_from((magnitude >= 0x7f800000U ? magnitude : rounded) | sign));
}

}  // namespace spillway
