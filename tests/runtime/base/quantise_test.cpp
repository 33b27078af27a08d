#include "runtime/base/quantise.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "runtime/base/codes.h"
#include "runtime/base/transpose.h"

namespace spillway {
namespace {

using Bytes = std::vector<std::byte>;

TEST(Codes, SmallFloatsHaveTheValuesOfTheirDefinitions) {
  for (uint32_t code = 0; code < 0x7f; ++code) {
    const auto mantissa = static_cast<float>(code % 8);
    const float value = code < 8 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, static_cast<int>(code / 8) - 10);
    EXPECT_EQ(e4m3_value(code), value);
    EXPECT_EQ(e4m3_value(code | 0x80), -value);
  }
  const std::vector<float> e2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (uint32_t code = 0; code < 16; ++code) EXPECT_EQ(e2m1_value(code), code < 8 ? e2m1[code] : -e2m1[code - 8]);
  for (int code = 0; code < 255; ++code) EXPECT_EQ(e8m0_value(code), std::ldexp(1.0F, code - 127));
}

TEST(Codes, TiesGoToTheEvenCode) {
  const auto rounded = [](Codes codes, std::vector<float> values) {
    const Encoding encoding{DType::kFp32, codes};
    const size_t count = values.size();
    values.resize(encoding.group());
    Bytes blocks(encoding.block_bytes());
    quantise(codes, values, blocks.data(), 0);
    dequantise(encoding, blocks.data(), 0, values);
    values.resize(count);
    return values;
  };
  EXPECT_THAT(rounded(Codes::kFp8, {448, 17, -19, 0x1p-10F, 0x3p-10F}), testing::ElementsAre(448, 16, -20, 0, 0x1p-8F));
  EXPECT_THAT(rounded(Codes::kMxfp4, {6, 5, -3.5, 0.25, 0.75}), testing::ElementsAre(6, 4, -4, 0, 1));
}

class Quantise : public testing::TestWithParam<Codes> {
 protected:
  // Groups of very different sizes, one of zeros, and a last block that is not full.
  Quantise() {
    std::normal_distribution<float> normal;
    for (int group = 0; group < 83; ++group) {
      const float size = group == 5 ? 0 : std::exp(6 * normal(random_));
      for (int i = 0; i < encoding_.group(); ++i) values_.push_back(size * normal(random_));
    }
    blocks_ = encoded(values_);
  }

  Bytes encoded(const std::vector<float>& values) const {
    Bytes blocks(encoding_.bytes(std::ssize(values)));
    quantise(GetParam(), values, blocks.data(), 0);
    return blocks;
  }

  std::vector<float> decoded(const Bytes& blocks, DType type = DType::kFp32) const {
    std::vector<float> values(values_.size());
    dequantise({type, GetParam()}, blocks.data(), 0, values);
    return values;
  }

  Encoding encoding_{DType::kFp32, GetParam()};
  std::mt19937 random_{7};
  std::vector<float> values_;
  Bytes blocks_;
};

TEST_P(Quantise, NoOtherCodeIsNearerAndNothingIsClipped) {
  EXPECT_EQ(encoding_.block_bytes() % 16, 0);
  const std::vector<float> got = decoded(blocks_);
  with_codes(GetParam(), [&]<class Code>(Code) {
    for (size_t i = 0; i < values_.size(); ++i) {
      const float scale = Code::scale(blocks_.data(), i);
      float least = INFINITY;
      float reach = 0;
      for (uint32_t code = 0; code < (Code::kCodesAByte == 1 ? 256U : 16U); ++code) {
        if (code % 128 == 127) continue;
        least = std::min(least, std::abs(Code::value(code) * scale - values_[i]));
        reach = std::max(reach, Code::value(code) * scale);
      }
      ASSERT_LE(std::abs(got[i] - values_[i]), least + 1e-6 * std::abs(values_[i])) << i;
      ASSERT_LE(std::abs(values_[i]), reach * (1 + 1e-6)) << i;
    }
  });
}

TEST_P(Quantise, LosesLittleOfEachGroup) {
  const std::vector<float> got = decoded(blocks_);
  for (size_t first = 0; first < got.size(); first += encoding_.group()) {
    double error = 0;
    double whole = 0;
    for (size_t i = first; i < first + encoding_.group(); ++i) {
      error += std::pow(got[i] - values_[i], 2);
      whole += std::pow(values_[i], 2);
    }
    EXPECT_LE(std::sqrt(error), (GetParam() == Codes::kFp8 ? 0.04 : 0.2) * std::sqrt(whole)) << first;
  }
}

TEST_P(Quantise, PiecesGiveTheSameBytesAsTheWhole) {
  Bytes blocks(blocks_.size());
  for (size_t end = values_.size(); end > 0;) {
    const size_t count = std::min<size_t>(end, (1 + random_() % 11) * encoding_.group());
    end -= count;
    quantise(GetParam(), std::span(values_).subspan(end, count), blocks.data(), static_cast<int64_t>(end));
  }
  EXPECT_TRUE(blocks == blocks_);
}

TEST_P(Quantise, AnyRunDecodesAsItsElementsDo) {
  const std::vector<float> all = decoded(blocks_, DType::kBf16);
  with_codes(GetParam(), [&]<class Code>(Code) {
    for (size_t i = 0; i < all.size(); ++i) ASSERT_EQ(all[i], widen(Code::template element<Bf16>(blocks_.data(), i)));
  });
  for (int trial = 0; trial < 50; ++trial) {
    const auto first = static_cast<int64_t>(random_() % all.size());
    std::vector<float> run(random_() % (all.size() - first + 1));
    dequantise_from({DType::kBf16, GetParam()}, first, run, [&](int64_t start, const CodeRun& out) {
      quantise(out.codes, std::span(values_).subspan(start, out.count), out.blocks, out.at);
    });
    ASSERT_TRUE(std::equal(run.begin(), run.end(), all.begin() + first)) << first;
  }
}

INSTANTIATE_TEST_SUITE_P(, Quantise, testing::Values(Codes::kNf4, Codes::kFp8, Codes::kMxfp4),
                         [](const auto& codes) { return std::string(name_of(codes.param)); });

TEST(Transpose, ReadsAnyRun) {
  constexpr int64_t kRows = 70;
  constexpr int64_t kCols = 9;
  std::vector<float> matrix(kRows * kCols);
  for (size_t i = 0; i < matrix.size(); ++i) matrix[i] = static_cast<float>(i);
  std::mt19937 random(3);
  for (int trial = 0; trial < 100; ++trial) {
    const auto first = static_cast<int64_t>(random() % matrix.size());
    std::vector<float> run(random() % (matrix.size() - first + 1), -1);
    read_transposed(matrix.data(), kRows, kCols, first, run);
    for (int64_t i = 0; i < std::ssize(run); ++i)
      ASSERT_EQ(run[i], matrix[(first + i) % kRows * kCols + (first + i) / kRows]);
  }
}

}  // namespace
}  // namespace spillway
