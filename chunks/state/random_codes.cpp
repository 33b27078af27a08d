#include "chunks/state/random_codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/base/codes.h"

namespace spillway {
namespace {

// Of fp8 only four exponents are drawn: the rest would give NaN, and mostly values that are too small to matter.
template <class Code>
constexpr uint64_t codes_from(uint64_t random) {
  return Code::kCodesAByte == 1 ? (random & 0x9f9f9f9f9f9f9f9fULL) | 0x4040404040404040ULL : random;
}

template <class Code>
float root_mean_square() {
  constexpr uint32_t kCodes = Code::kCodesAByte == 1 ? 256 : 16;
  float sum = 0;
  for (uint32_t random = 0; random < kCodes; ++random) {
    const float value = Code::value(codes_from<Code>(random) % kCodes);
    sum += value * value;
  }
  return std::sqrt(sum / kCodes);
}

// The stored bits of a group's scale, from 32 random ones.
template <class Code>
class Scales {
 public:
  explicit Scales(float deviation) : exact_(bits_of(deviation / root_mean_square<Code>())) {
    const float excess = float_from((exact_ & 0x7fffffU) | bits_of(1));
    higher_ = static_cast<uint32_t>((excess * excess - 1) / 3 * 0x1p24F);
  }

  // A power of two is the one above so often that the variance is right. Other scales get a random sign, since nf4's
  // values lean to one side.
  uint32_t from(uint32_t random) const {
    if (Code::kBytesAScale == 1) return (exact_ >> 23) + (random >> 8 < higher_ ? 1 : 0);
    return exact_ | (random & 0x80000000U);
  }

 private:
  uint32_t exact_;
  uint32_t higher_ = 0;
};

}  // namespace

void draw_codes(RandomKey key, float deviation, int64_t first, const CodeRun& out) {
  with_codes(out.codes, [&]<class Code>(Code) {
    constexpr int64_t kWords = Code::kGroup / Code::kCodesAByte / sizeof(uint64_t);
    const Scales<Code> scales(deviation);
    const RandomKey of_scales = key.with(UINT64_MAX - 1);
    std::byte* const blocks = out.blocks;
    uint64_t group = first / Code::kGroup;
    for (int64_t at = out.at, end = out.at + out.count; at < end; at += Code::kGroup, ++group) {
      std::byte* codes = blocks + Code::code_offset(at);
#pragma GCC unroll 8
      for (int64_t word = 0; word < kWords; ++word) {
        const uint64_t drawn = codes_from<Code>(key.with(group * kWords + word).value);
        std::memcpy(codes + word * sizeof drawn, &drawn, sizeof drawn);
      }
      const uint32_t scale = scales.from(of_scales.bits(static_cast<uint32_t>(group)));
      std::memcpy(blocks + Code::scale_offset(at), &scale, Code::kBytesAScale);
    }
  });
}

}  // namespace spillway
