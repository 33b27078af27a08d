#include "chunks/state/random_codes.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "runtime/base/quantise.h"

namespace spillway {
namespace {

class RandomCodes : public testing::TestWithParam<Codes> {
 protected:
  static constexpr int64_t kCount = 1 << 17;

  std::vector<float> drawn(uint64_t seed, float deviation, int64_t first = 0) const {
    std::vector<std::byte> blocks(encoding_.bytes(kCount - first));
    draw_codes(RandomKey{seed}.with(0), deviation, first, {GetParam(), blocks.data(), 0, kCount - first});
    std::vector<float> values(kCount - first);
    dequantise(encoding_, blocks.data(), 0, values);
    return values;
  }

  Encoding encoding_{DType::kFp32, GetParam()};
};

TEST_P(RandomCodes, HaveAMeanOfZeroAndTheDeviationAskedFor) {
  for (const float deviation : {0.02F, 0.013F, 1.0F}) {
    double sum = 0;
    double squares = 0;
    for (const float value : drawn(1, deviation)) {
      sum += value;
      squares += value * value;
    }
    EXPECT_NEAR(sum / kCount, 0, 0.012 * deviation);
    EXPECT_NEAR(std::sqrt(squares / kCount), deviation, 0.02 * deviation);
  }
}

TEST_P(RandomCodes, DependOnTheKeyAndThePlaceAlone) {
  const std::vector<float> all = drawn(1, 1);
  const int64_t first = int64_t{3} * encoding_.group();
  EXPECT_TRUE(drawn(1, 1, first) == std::vector(all.begin() + first, all.end()));
  EXPECT_FALSE(drawn(2, 1) == all);
}

INSTANTIATE_TEST_SUITE_P(, RandomCodes, testing::Values(Codes::kNf4, Codes::kFp8, Codes::kMxfp4),
                         [](const auto& codes) { return std::string(name_of(codes.param)); });

}  // namespace
}  // namespace spillway
