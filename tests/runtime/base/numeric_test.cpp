#include "runtime/base/numeric.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <type_traits>

namespace spillway {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr uint32_t kSign = 0x8000;

// The reference is IEEE 754's definition of a format, in double precision, and shares no bit trick with the code.
template <class T>
class Numeric : public testing::Test {
 protected:
  static constexpr int kFractionBits = std::is_same_v<T, Bf16> ? 7 : 10;
  static constexpr int kBias = std::is_same_v<T, Bf16> ? 127 : 15;
  static constexpr uint32_t kInfinityCode = (2 * kBias + 1) << kFractionBits;
  static constexpr uint32_t kRandomValues = 1U << (23 - kFractionBits);

  // Infinity's code gives the next power of two, which is what rounding takes it for.
  static double magnitude(uint32_t code) {
    const int exponent = static_cast<int>(code >> kFractionBits);
    const double fraction = std::ldexp(code % (1U << kFractionBits), -kFractionBits);
    return exponent == 0 ? std::ldexp(fraction, 1 - kBias) : std::ldexp(1 + fraction, exponent - kBias);
  }

  static float between(uint32_t code, double share) {
    return static_cast<float>(magnitude(code) + share * (magnitude(code + 1) - magnitude(code)));
  }

  static bool is_nan(T value) { return (value.bits & ~kSign) > kInfinityCode; }
};

using Formats = testing::Types<Bf16, Fp16>;
TYPED_TEST_SUITE(Numeric, Formats, );

TYPED_TEST(Numeric, WidensEveryCode) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const TypeParam value{static_cast<uint16_t>(bits)};
    const uint32_t code = bits & ~kSign;
    if (this->is_nan(value)) {
      ASSERT_TRUE(std::isnan(widen(value))) << bits;
    } else {
      const float expected = code == this->kInfinityCode ? kInfinity : static_cast<float>(this->magnitude(code));
      ASSERT_EQ(bits_of(widen(value)), bits_of(bits == code ? expected : -expected)) << bits;
    }
  }
}

TYPED_TEST(Numeric, RoundsToNearestEvenAtBothEndsAndTheMiddleOfEveryGap) {
  for (uint32_t code = 0; code < this->kInfinityCode; ++code) {
    const float low = this->between(code, 0);
    const float middle = this->between(code, 0.5);
    const float high = code + 1 == this->kInfinityCode ? kInfinity : this->between(code, 1);
    const std::pair<float, uint32_t> cases[] = {{low, code},
                                                {std::nextafter(low, high), code},
                                                {std::nextafter(middle, low), code},
                                                {middle, code + code % 2},
                                                {std::nextafter(middle, high), code + 1},
                                                {std::nextafter(high, low), code + 1},
                                                {high, code + 1}};
    for (const auto& [value, expected] : cases) {
      ASSERT_EQ(narrow<TypeParam>(value).bits, expected) << value;
      ASSERT_EQ(narrow<TypeParam>(-value).bits, expected | kSign) << -value;
    }
  }
}

TYPED_TEST(Numeric, NanStaysNanWhateverItsPayload) {
  for (const uint32_t bits : {0x7f800001U, 0x7f801000U, 0x7fc00000U, 0x7fffffffU, 0xff800001U, 0xffffffffU}) {
    EXPECT_TRUE(this->is_nan(narrow<TypeParam>(float_from(bits)))) << bits;
    for (const uint32_t random : {0U, 1U, 0xffffffffU}) {
      EXPECT_TRUE(this->is_nan(narrow_randomly<TypeParam>(float_from(bits), random))) << bits;
    }
  }
}

TYPED_TEST(Numeric, RandomRoundingKeepsEveryRepresentableValueAndInfinity) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const TypeParam value{static_cast<uint16_t>(bits)};
    if (this->is_nan(value)) continue;
    for (const uint32_t random : {0U, 0x9000U, 0xffffffffU}) {
      ASSERT_EQ(narrow_randomly<TypeParam>(widen(value), random).bits, bits) << random;
    }
  }
}

// Over all random values the share that rounds up is the place in the gap exactly, so the mean is the value.
TYPED_TEST(Numeric, RandomRoundingPicksANeighbourWithoutBias) {
  const uint32_t least_normal = 1U << this->kFractionBits;
  const uint32_t one = this->kBias << this->kFractionBits;
  for (const uint32_t code : {0U, 5U, least_normal - 1, least_normal, one - 1, one, this->kInfinityCode - 2}) {
    for (const uint32_t place : {1U, this->kRandomValues / 3, this->kRandomValues - 1}) {
      const float value = this->between(code, static_cast<double>(place) / this->kRandomValues);
      uint32_t ups = 0;
      for (uint32_t random = 0; random < this->kRandomValues; ++random) {
        const uint32_t rounded = narrow_randomly<TypeParam>(value, random).bits;
        ASSERT_TRUE(rounded == code || rounded == code + 1) << value;
        ASSERT_TRUE(narrow_randomly<TypeParam>(-value, random | 0xabcd0000U).bits == (rounded | kSign)) << value;
        ups += rounded - code;
      }
      EXPECT_EQ(ups, place) << value;
    }
  }
}

TEST(NumericFp16, AgreesWithTheCompilersType) {
#ifdef __FLT16_MAX__
  for (uint64_t bits = 0; bits <= 0xffffffffU; bits += 4099) {
    const float value = float_from(static_cast<uint32_t>(bits));
    if (std::isnan(value)) continue;
    const auto expected = static_cast<_Float16>(value);
    ASSERT_EQ(narrow<Fp16>(value).bits, __builtin_bit_cast(uint16_t, expected)) << value;
    ASSERT_EQ(widen(narrow<Fp16>(value)), static_cast<float>(expected)) << value;
  }
#else
  GTEST_SKIP() << "this compiler has no _Float16";
#endif
}

TEST(NumericFp16, RandomRoundingOverflowsToInfinity) {
  for (const float value : {65536.0F, 1e20F, std::numeric_limits<float>::max()}) {
    EXPECT_EQ(widen(narrow_randomly<Fp16>(value, 0)), kInfinity);
    EXPECT_EQ(widen(narrow_randomly<Fp16>(-value, 0xffff)), -kInfinity);
  }
}

TEST(NumericIntegers, RoundUp) {
  EXPECT_EQ(ceil_div(0, 4), 0);
  EXPECT_EQ(ceil_div(8, 4), 2);
  EXPECT_EQ(ceil_div(9, 4), 3);
  EXPECT_EQ(round_up((int64_t{1} << 33) + 1, 256), (int64_t{1} << 33) + 256);
}

}  // namespace
}  // namespace spillway
