#include "runtime/base/quantise.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "runtime/base/codes.h"
#include "runtime/base/fp8.h"

namespace spillway {
namespace {

constexpr float kLargestE4m3 = 448;
constexpr float kLeastDivisor = 1e-38F;

// Without their signs floats are ordered as their bits are, and a maximum of integers vectorises.
template <int kCount>
SPILLWAY_INLINE float largest_magnitude(const float* values) {
  int32_t largest = 0;
  for (int i = 0; i < kCount; ++i) largest = std::max(largest, static_cast<int32_t>(bits_of(values[i]) & 0x7fffffffU));
  return float_from(largest);
}

SPILLWAY_INLINE uint32_t nf4_code(float value) {
  uint32_t code = 0;
#pragma GCC unroll 15
  for (uint32_t below = 0; below < 15; ++below) code += value > (nf4_value(below) + nf4_value(below + 1)) / 2 ? 1 : 0;
  return code;
}

template <Codes kCodes>
SPILLWAY_INLINE void quantise_group(const float* __restrict values, std::byte* __restrict codes, std::byte* scale) {
  constexpr int kGroup = Coded<kCodes>::kGroup;
  const float largest = largest_magnitude<kGroup>(values);
  std::array<uint32_t, kGroup> chosen;
  if constexpr (kCodes == Codes::kNf4) {
    std::memcpy(scale, &largest, sizeof largest);
    const float inverse = 1 / std::max(largest, kLeastDivisor);
    for (int i = 0; i < kGroup; ++i) chosen[i] = nf4_code(values[i] * inverse);
  } else if constexpr (kCodes == Codes::kFp8) {
    const float step = std::max(largest / kLargestE4m3, kLeastDivisor);
    std::memcpy(scale, &step, sizeof step);
    for (int i = 0; i < kGroup; ++i) {
      chosen[i] = magnitude_code<3, -6>(values[i] / step, 0x7e) | (bits_of(values[i]) >> 31 << 7);
    }
  } else {
    // The largest code is 1.5 * 2^2, so a mantissa above one half needs the next exponent.
    const uint32_t exponent = std::clamp((bits_of(largest) + 0x3fffffU) >> 23, 3U, 254U) - 2;
    *scale = static_cast<std::byte>(exponent);
    const float inverse = 1 / e8m0_value(exponent);
    for (int i = 0; i < kGroup; ++i) {
      chosen[i] = magnitude_code<1, 0>(values[i] * inverse, 7) | (bits_of(values[i]) >> 31 << 3);
    }
  }
  for (int i = 0; i < kGroup / Coded<kCodes>::kCodesAByte; ++i) {
    codes[i] = static_cast<std::byte>(kCodes == Codes::kFp8 ? chosen[i] : chosen[2 * i] | chosen[2 * i + 1] << 4);
  }
}

template <Codes kCodes>
SPILLWAY_INLINE void quantise_groups(std::span<const float> values, std::byte* blocks, int64_t at) {
  using Code = Coded<kCodes>;
  for (int64_t i = 0; i < std::ssize(values); i += Code::kGroup) {
    quantise_group<kCodes>(&values[i], blocks + Code::code_offset(at + i), blocks + Code::scale_offset(at + i));
  }
}

}  // namespace

void quantise(Codes codes, std::span<const float> values, std::byte* blocks, int64_t at) {
  if (codes == Codes::kNf4) return quantise_groups<Codes::kNf4>(values, blocks, at);
  if (codes == Codes::kFp8) return quantise_groups<Codes::kFp8>(values, blocks, at);
  quantise_groups<Codes::kMxfp4>(values, blocks, at);
}

void dequantise(const Encoding& encoding, const std::byte* blocks, int64_t first, std::span<float> out) {
  with_codes(encoding.codes, [&]<class Code>(Code) {
    std::array<float, Code::kCodesAByte == 1 ? 256 : 16> values;
    for (uint32_t code = 0; code < values.size(); ++code) values[code] = Code::value(code);
    for (int64_t i = 0; i < std::ssize(out);) {
      const float scale = Code::scale(blocks, first + i);
      const int64_t end = std::min(std::ssize(out), round_up(first + i + 1, Code::kGroup) - first);
      for (; i < end; ++i) out[i] = values[Code::code(blocks, first + i)] * scale;
    }
  });
  with_type(encoding.type, [&]<class T>(T) {
    for (float& value : out) value = widen(narrow<T>(value));
  });
}

void dequantise_from(const Encoding& encoding, int64_t first, std::span<float> out,
                     const std::function<void(int64_t first, const CodeRun&)>& read_codes) {
  constexpr int64_t kPiece = 32768;
  std::vector<std::byte> blocks(encoding.bytes(std::min(kPiece, std::ssize(out) + encoding.group())));
  while (!out.empty()) {
    const int64_t before = first % encoding.group();
    const int64_t count = std::min(std::ssize(out), kPiece - before);
    read_codes(first - before, {encoding.codes, blocks.data(), 0, round_up(before + count, encoding.group())});
    dequantise(encoding, blocks.data(), before, out.first(count));
    first += count;
    out = out.subspan(count);
  }
}

}  // namespace spillway
