#include "models/hf/added_tokens.h"

#include <gmock/gmock.h>

#include "runtime/base/random.h"

namespace spillway::test {
namespace {

constexpr int64_t kRows = 300;
constexpr int64_t kCols = 32;

// Random rows around 1, but for those that training would have left so.
class Embedding final : public TensorSource {
 public:
  void read(const std::string& /*name*/, int64_t first, std::span<float> out) const override {
    for (float& value : out) {
      const int64_t row = first / kCols;
      const int64_t col = first++ % kCols;
      value = 1 + noise(row, col);
      if (row == 2) value = 1 + noise(1, col) + noise(row, col) / 50;          // Like another added token,
      if (row == 3) value = 1 + noise(kRows - 1, col) + noise(row, col) / 50;  // like the padding,
      if (row == 4) value = noise(row, col) / 1000;                            // decayed to nothing,
      if (row == 5) value = 1;                                                 // or made as the mean.
      if (row == 6) value = 1 + noise(1, col) + noise(row, col) / 4;           // This one was tuned away.
    }
  }

 private:
  static float noise(int64_t row, int64_t col) {
    return static_cast<float>(RandomKey{}.with(row).with(col).value >> 40) * 0x1p-23F - 1;
  }
};

TEST(UntrainedTokens, AreThoseWhoseRowsTellThemFromNothingElse) {
  const std::vector<int32_t> added = {0, 1, 2, 3, 4, 5, 6, kRows};
  const std::vector<int32_t> used = {0, 2, 3, 4, 5, 6, kRows};
  EXPECT_THAT(untrained_tokens(Embedding(), {"table", {kRows, kCols}}, used, added), testing::ElementsAre(2, 3, 4, 5));
}

}  // namespace
}  // namespace spillway::test
