#include "tools/reports/self_check.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "runtime/kernels/backend.h"

namespace spillway {
namespace {

using ::testing::HasSubstr;

TinyResult on_cpu(const TinyModel& model, DType precision) { return train_tiny(model, DeviceKind::kCpu, precision); }

TEST(SelfCheck, FailsWhatASlightlyWrongKernelWouldGive) {
  const TinyModel model = tiny_models()[1];
  const TinyResult exact = on_cpu(model, DType::kFp32);
  const TinyResult rounded = on_cpu(model, DType::kBf16);
  EXPECT_GT(exact.loss_drop, 0);
  EXPECT_TRUE(compare(rounded, exact, rounded).is_right());

  TinyModel wider = model;
  wider.config.replace(wider.config.find("100"), 3, "101");
  EXPECT_FALSE(compare(on_cpu(wider, DType::kBf16), exact, rounded).is_right()) << "a window that is off by one";

  const std::string name = "model.layers.0.mlp.up_proj.weight";
  const auto after = [&](const auto& fault) {
    TinyResult faulty = rounded;
    fault(faulty, faulty.gradients.at(name).values);
    const Finding finding = compare(faulty, exact, rounded);
    return finding.is_right() ? "right" : finding.what;
  };
  using Values = std::vector<float>;
  EXPECT_THAT(after([](TinyResult&, Values& values) { std::fill_n(values.end() - 16, 16, 0.0F); }), HasSubstr(name));
  EXPECT_THAT(after([](TinyResult&, Values& values) { values[7] = NAN; }), HasSubstr(name));
  EXPECT_THAT(after([](TinyResult&, Values& values) {
                for (float& value : values) value *= 1.06F;
              }),
              HasSubstr(name));
  EXPECT_THAT(after([](TinyResult& result, Values&) { result.loss_drop *= 0.9; }), HasSubstr("update"));
  EXPECT_THAT(after([](TinyResult& result, Values&) { result.gradients.clear(); }), HasSubstr("gradient"));
}

// A token that rounding sent to another expert would make the yardstick too long to measure with.
TEST(SelfCheck, RoundingLeavesTheExpertsTheirTokens) {
  const TinyModel& model = tiny_models()[2];
  const TinyResult exact = on_cpu(model, DType::kFp32);
  TinyResult rounded = on_cpu(model, DType::kBf16);
  const TinyResult yardstick = rounded;
  for (float& value : rounded.gradients.at("model.layers.1.mlp.experts.3.up_proj.weight").values) value *= 1.06F;
  EXPECT_FALSE(compare(rounded, exact, yardstick).is_right());
  EXPECT_THAT(exact.gradients.at("model.layers.1.mlp.experts.7.up_proj.weight").values, ::testing::Each(0.0F));
}

TEST(SelfCheck, UnderLoraEveryAdapterHasAGradientToCompare) {
  const TinyResult result = on_cpu(tiny_models().back(), DType::kFp32);
  EXPECT_EQ(result.gradients.size(), 2 * 7 * 2);
  for (const auto& [name, gradient] : result.gradients) EXPECT_GT(std::ranges::max(gradient.values), 0) << name;
  EXPECT_GT(result.loss_drop, 0);
}

TEST(SelfCheck, TheGpuPasses) {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  for (const TinyModel& model : tiny_models()) {
    const Finding finding = compare(train_tiny(model, DeviceKind::kCuda, DType::kBf16), on_cpu(model, DType::kFp32),
                                    on_cpu(model, DType::kBf16));
    EXPECT_LE(finding.error, finding.limit) << model.name << ": " << finding.what;
  }
}

}  // namespace
}  // namespace spillway
