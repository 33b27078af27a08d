#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/base/quantise.h"
#include "runtime/kernels/fp8_cast.h"
#include "runtime/kernels/fp8_grouped_products.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/expert_path.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

using enum Fp8Format;
constexpr DType kBf16 = DType::kBf16;

// By the formats' definitions, and not by their bits.
double nearest(Fp8Format format, double value) {
  const int mantissa = format == kE4m3 ? 3 : 2;
  const int exponent = std::max(value == 0 ? -99 : std::ilogb(value), format == kE4m3 ? -6 : -14);
  return std::ldexp(std::nearbyint(std::ldexp(value, mantissa - exponent)), exponent - mantissa);
}

Table rounded_to(Fp8Format format, Table table) {
  double largest = 0;
  for (const double value : table.values) largest = std::max(largest, std::abs(value));
  double scale = 0x1p-60;
  while (largest > scale * (format == kE4m3 ? 448 : 57344)) scale *= format == kE4m3 ? 2 : 16;
  for (double& value : table.values) value = nearest(format, value / scale) * scale;
  return table;
}

// Magnitudes over so many binades that some become subnormal, and some zero.
Table spread_table(int64_t rows, int64_t cols, uint64_t seed, int top) {
  Table table = random_table(rows, cols, kBf16, seed);
  for (size_t i = 0; i < table.values.size(); ++i)
    table.values[i] = std::ldexp(table.values[i], top - static_cast<int>(i % 37));
  return table;
}

class Fp8Kernels : public BackendTest {
 protected:
  Fp8Matrix blank(Fp8Format format, int64_t rows, int64_t cols) {
    const Matrix room = device().blank(kBf16, rows, cols / 2);
    return {room.row<uint8_t>(0), device().blank(DType::kFp32, 1, 1).row<float>(0), format, rows, cols};
  }

  Fp8Cast target(Fp8Format format, int64_t rows, int64_t cols, const std::vector<int32_t>& counts = {}) {
    const int runs = std::max(1, static_cast<int>(counts.size()));
    return {blank(format, rows, cols), blank(format, cols, transposed_width(rows, runs)),
            counts.empty() ? nullptr : device().upload(counts), runs};
  }

  Fp8Cast cast(Fp8Format format, const Table& values, const std::vector<int32_t>& counts = {}) {
    const Fp8Cast to = target(format, values.rows, values.cols, counts);
    kernels().of<Fp8CastKernels>().cast(device().upload(values, kBf16, View::kStrided), to);
    return to;
  }

  Table values_of(const Fp8Matrix& matrix) {
    device().download(Matrix{reinterpret_cast<std::byte*>(matrix.codes), kBf16, 1, 1});  // Checks the guards.
    const std::vector<uint8_t> codes = device().download(matrix.codes, matrix.rows * matrix.stride);
    const double scale = device().download(matrix.scale, 1)[0];
    Table table(matrix.rows, matrix.cols);
    for (size_t i = 0; i < codes.size(); ++i) table.values[i] = fp8_value(matrix.format, codes[i]) * scale;
    return table;
  }

  // `wide` has the rows that are in use.
  void expect_cast_of(const Table& wide, const Fp8Cast& to, std::vector<int32_t> counts = {}) {
    if (counts.empty()) counts = {static_cast<int32_t>(wide.rows)};
    const Table expected = rounded_to(to.format(), wide);
    if (to.straight) {
      EXPECT_EQ(mismatch(values_of(to.straight).block(0, wide.rows, 0, wide.cols), expected), "");
    }
    if (!to.transposed) return;
    Table padded(wide.cols, to.transposed.cols);
    int64_t row = 0;
    int64_t column = 0;
    for (const int32_t count : counts) {
      padded.add_at(0, column, expected.block(row, count, 0, wide.cols).transposed());
      row += count;
      column += round_up(count, kRunGrain);
    }
    EXPECT_EQ(mismatch(values_of(to.transposed).block(0, wide.cols, 0, column), padded.block(0, wide.cols, 0, column)),
              "");
  }

  // call(to, remade) runs a gating's gradient. The two guesses are both wrong, both right, and wrong in turn; and then
  // the casts share a site.
  template <class Call>
  void expect_remade_codes(const Table& gradient, const Table& gated, const std::vector<int32_t>& counts,
                           const Call& call) {
    const int64_t first = new_sites_ += 4;
    for (const auto& [own, other] : {std::pair(0, 1), {0, 1}, {2, 1}, {2, 3}, {3, 3}}) {
      Fp8Cast to = target(kE5m2, gradient.rows, gradient.cols, counts);
      Fp8Cast remade = target(kE4m3, gated.rows, gated.cols, counts);
      remade.straight = {};
      if (own == 2) (other == 1 ? to.straight : to.transposed) = {};
      to.site.part = first + own;
      remade.site.part = first + other;
      call(to, remade);
      expect_cast_of(gradient, to, counts);
      expect_cast_of(gated, remade, counts);
    }
  }

  // Tensor cores sum fp8 products in about 14 bits.
  static Tolerance of_sums(DType type) { return {roundoff(type), on_gpu() ? 3e-3 : 1e-5}; }

 private:
  int64_t new_sites_ = 0;
};
ON_EACH_BACKEND(Fp8Kernels);

// All casts here share a site, so the GPU's guess is right for a repeated `top` and wrong otherwise.
TEST_P(Fp8Kernels, ACastRoundsToNearestWhateverWasCastBefore) {
  for (const Fp8Format format : {kE4m3, kE5m2}) {
    for (const auto& [rows, cols] : {std::pair(1, 16), {1101, 272}, {128, 128}}) {
      for (const int top : {3, 3, -40, 20, -90}) {
        const Table values = spread_table(rows, cols, 1, top);
        expect_cast_of(values, cast(format, values));
      }
      device().release();
    }
  }
}

TEST_P(Fp8Kernels, TheLargestCodeNeedsNoLargerScale) {
  for (const auto& [largest, scale] : {std::pair(448.0, 1.0F), {450.0, 2.0F}, {224.0, 0.5F}}) {
    EXPECT_EQ(device().download(cast(kE4m3, Table(1, 16, -largest)).straight.scale, 1)[0], scale) << largest;
  }
}

TEST_P(Fp8Kernels, WhatIsNotFiniteSpoilsTheScale) {
  for (const double bad : {INFINITY, NAN}) {
    Table values(200, 32, 1);
    values(150, 17) = bad;
    EXPECT_TRUE(std::isnan(device().download(cast(kE5m2, values).transposed.scale, 1)[0]));
  }
  expect_cast_of(Table(3, 16, 0), cast(kE5m2, Table(3, 16, 0)));
}

TEST_P(Fp8Kernels, RunsArePaddedApartAndUnusedRowsCountForNothing) {
  std::vector<int32_t> many(70);
  for (size_t i = 0; i < many.size(); ++i) many[i] = static_cast<int32_t>(i * i % 7);
  for (const std::vector<int32_t>& counts : {{0, 3, 0, 300, 128, 1, 0}, many}) {
    const int64_t used = std::reduce(counts.begin(), counts.end());
    Table values = spread_table(used + 5, 48, 2, 0);
    values(used, 0) = NAN;
    expect_cast_of(values.block(0, used, 0, 48), cast(kE4m3, values, counts), counts);
  }
}

TEST_P(Fp8Kernels, CodesAreCastAsTheirValuesAre) {
  constexpr int64_t kCols = 208;
  const Table table = spread_table(160, kCols, 3, 0);
  const std::vector<float> values(table.values.begin(), table.values.end());
  const Encoding encoding{kBf16, Codes::kFp8};
  std::vector<std::byte> blocks(encoding.bytes(std::ssize(values)));
  quantise(encoding.codes, values, blocks.data(), 0);
  std::vector<float> decoded(values.size());
  dequantise(encoding, blocks.data(), 0, decoded);
  const Table wide(Matrix{reinterpret_cast<std::byte*>(&decoded[3 * kCols]), DType::kFp32, 150, kCols});
  const Fp8Cast to = target(kE4m3, wide.rows, kCols);
  kernels().of<Fp8CastKernels>().cast_decoded({device().upload(blocks), kBf16, wide.rows, kCols}, 3 * kCols, to);
  expect_cast_of(wide, to);
}

TEST_P(Fp8Kernels, AGluCastsItsOwnResultsWithOrWithoutWritingThem) {
  constexpr int64_t kRows = 150;
  constexpr int64_t kWidth = 144;
  auto& casts = kernels().of<Fp8CastKernels>();
  for (const Gating& gating : {Gating{}, Gating::gelu()}) {
    const Table inputs = random_table(kRows, 2 * kWidth, kBf16, 1, 4);
    const Table of_out = random_table(kRows, kWidth, kBf16, 2, 1e-4);
    const Matrix gate_up = device().upload(inputs, kBf16);
    const Matrix out = device().blank(kBf16, kRows, kWidth);
    const Matrix gradient = device().blank(kBf16, kRows, 2 * kWidth);
    kernels().of<GluKernels>().glu_backward(gating, gate_up, device().upload(of_out, kBf16), gradient, out);

    // Forward and backward take turns at one site, so every guess is wrong.
    const Matrix own_out = device().blank(kBf16, kRows, kWidth);
    const Matrix own_gradient = device().upload(inputs, kBf16);
    const Matrix remade = device().upload(of_out, kBf16);
    for (const bool writes : {true, false}) {
      const Fp8Cast forward = target(kE4m3, kRows, kWidth);
      casts.cast_glu(gating, gate_up, writes ? own_out : Matrix{}, forward);
      expect_cast_of(device().download(own_out), forward);
      const Fp8Cast backward = target(kE5m2, kRows, 2 * kWidth);
      if (writes) casts.cast_glu_backward(gating, own_gradient, remade, own_gradient, remade, backward, {});
      if (!writes) casts.cast_glu_backward(gating, gate_up, device().upload(of_out, kBf16), {}, {}, backward, {});
      expect_cast_of(device().download(own_gradient), backward);
    }
    expect_remade_codes(device().download(own_gradient), device().download(own_out), {},
                        [&](const Fp8Cast& to, const Fp8Cast& of_result) {
                          casts.cast_glu_backward(gating, gate_up, device().upload(of_out, kBf16), {}, {}, to,
                                                  of_result);
                        });
    EXPECT_EQ(mismatch(device().download(remade), device().download(own_out)), "");
    EXPECT_EQ(mismatch(device().download(own_out), device().download(out), rounded(kBf16, 2)), "");
    EXPECT_EQ(mismatch(device().download(own_gradient), device().download(gradient), rounded(kBf16, 2)), "");
  }
}

TEST_P(Fp8Kernels, SlotsAreCastAsTheyAreDispatchedAndGated) {
  constexpr int64_t kTokens = 100;
  constexpr int64_t kSlots = 3 * kTokens;
  constexpr int64_t kWidth = 256;
  const std::vector<int32_t> counts = {3, 0, 1, 231, 65, 0};
  std::vector<int32_t> places(kSlots);
  std::vector<int32_t> sources(kSlots);
  for (int32_t slot = 0; slot < kSlots; ++slot) sources[places[slot] = slot * 77 % static_cast<int32_t>(kSlots)] = slot;
  const Slots slots{device().upload(places), 3,
                    device().upload(random_table(1, kSlots, DType::kFp32, 1), DType::kFp32).row<float>(0),
                    device().upload(sources)};
  const Matrix x = device().upload(spread_table(kTokens, 144, 2, 3), kBf16);
  const Table inputs = random_table(kSlots, 2 * kWidth, kBf16, 3, 4);
  const Table of_out = random_table(kSlots, kWidth, kBf16, 4, 1e-4);
  const auto put = [&](const Table& table) { return device().upload(table, kBf16); };
  const auto get = [&](const Matrix& matrix) { return device().download(matrix); };

  const std::array plain = {device().blank(kBf16, kSlots, x.cols), put(inputs), put(of_out)};
  const Matrix of_weights = device().blank(DType::kFp32, 1, kSlots);
  kernels().of<SlotKernels>().dispatch(x, slots, plain[0]);
  kernels().of<SlotKernels>().weighted_glu_backward({}, plain[1], slots, plain[2], of_weights.row<float>(0), true);

  // The casts take turns at one site, so every guess is wrong.
  auto& casts = kernels().of<Fp8CastKernels>();
  const std::array own = {device().blank(kBf16, kSlots, x.cols), put(inputs), put(of_out), put(of_out)};
  for (const bool writes : {true, false}) {
    const auto result = [&](int i) { return writes ? own[i] : Matrix{}; };
    for (const Fp8Format format : {kE4m3, kE5m2}) {
      const Fp8Cast to = target(format, kSlots, x.cols, counts);
      casts.cast_dispatched(x, slots, result(0), to);
      expect_cast_of(get(plain[0]), to, counts);
    }
    const Fp8Cast forward = target(kE4m3, kSlots, kWidth, counts);
    casts.cast_weighted_glu({}, put(inputs), slots, result(3), forward);
    expect_cast_of(get(own[3]), forward, counts);
    const Fp8Cast backward = target(kE5m2, kSlots, 2 * kWidth, counts);
    const Matrix parts = device().blank(DType::kFp32, 2, kSlots);
    casts.cast_weighted_glu_backward({}, writes ? own[1] : put(inputs), slots, writes ? own[2] : put(of_out), result(1),
                                     result(2), parts, backward, {});
    expect_cast_of(get(own[1]), backward, counts);
    EXPECT_EQ(mismatch(product(Table(1, 2, 1), get(parts)), get(of_weights), rounded(DType::kFp32)), "");
  }
  expect_remade_codes(get(own[1]), get(own[3]), counts, [&](const Fp8Cast& to, const Fp8Cast& of_result) {
    const Matrix parts = device().blank(DType::kFp32, 2, kSlots);
    casts.cast_weighted_glu_backward({}, put(inputs), slots, put(of_out), {}, {}, parts, to, of_result);
    EXPECT_EQ(mismatch(product(Table(1, 2, 1), get(parts)), get(of_weights), rounded(DType::kFp32)), "");
  });
  EXPECT_EQ(mismatch(get(own[2]), get(own[3])), "");
  for (const int i : {0, 1, 2}) EXPECT_EQ(mismatch(get(own[i]), get(plain[i]), rounded(kBf16, 2)), "");
}

TEST_P(Fp8Kernels, ANormCastsTheSameValuesWhicheverResultsItWrites) {
  for (const auto& [rows, width] : {std::pair<int64_t, int64_t>(1030, 144), {3, Fp8CastKernels::kWidestNorm}}) {
    Norm norm{device().upload(random_table(rows, width, kBf16, 1, 30), kBf16),
              device().upload(random_table(1, width, kBf16, 2), kBf16), 1e-5F, 1};
    for (int left_out = 0; left_out < 4; ++left_out) {
      norm.scale *= 3;  // So every guess is wrong.
      const Matrix plain = device().blank(kBf16, rows, width);
      const Matrix alone = device().blank(kBf16, rows, width);
      auto* inverses = device().blank(DType::kFp32, 1, rows).row<float>(0);
      kernels().of<NormKernels>().rms_norm(norm, plain, {});
      kernels().of<Fp8CastKernels>().cast_norm(norm, alone, {}, inverses);
      EXPECT_EQ(mismatch(device().download(alone), device().download(plain), rounded(kBf16, 2)), "");

      Fp8Cast to = target(kE4m3, rows, width);
      if (left_out == 1) to.straight = {};
      if (left_out >= 2) to.transposed = {};
      const Matrix out = left_out % 2 == 0 ? device().blank(kBf16, rows, width) : Matrix{};
      kernels().of<Fp8CastKernels>().cast_norm(norm, out, to, inverses);
      expect_cast_of(device().download(alone), to);
      EXPECT_EQ(out ? mismatch(device().download(out), device().download(alone)) : "", "");
    }
  }
}

TEST_P(Fp8Kernels, AProductHasBothScalesItsAddendAndItsBias) {
  if (on_gpu() && !gpu_abilities().multiplies_fp8()) GTEST_SKIP() << "this needs compute capability 8.9";
  for (const auto& [first, second] : {std::pair(kE4m3, kE4m3), {kE5m2, kE4m3}, {kE4m3, kE5m2}}) {
    const Table a = random_table(37, 304, kBf16, 1, 900);
    const Table b = random_table(80, 304, kBf16, 2, 1e-3);
    const Table addend = random_table(37, 48, kBf16, 3);
    const Table bias = random_table(1, 48, kBf16, 4);
    Table expected =
        product(rounded_to(first, a).block(0, 37, 16, 272), rounded_to(second, b).block(32, 48, 16, 272).transposed());
    expected.add_at(0, 0, addend);
    const bool forward = first == second;
    for (int64_t row = 0; forward && row < expected.rows; ++row) expected.add_at(row, 0, bias);
    for (const DType type : {kBf16, forward ? kBf16 : DType::kFp32}) {
      const Matrix out = device().upload(addend, type, View::kStrided);
      kernels().of<ProductKernels>().multiply_fp8({cast(first, a).straight.columns(16, 272),
                                                   cast(second, b).straight.row_range(32, 48).columns(16, 272), out,
                                                   out, forward ? device().upload(bias, type) : Matrix{}, !forward});
      EXPECT_EQ(mismatch(device().download(out), expected, of_sums(type)), "");
    }
  }
}

using Fp8Experts = Fp8Kernels;
ON_BACKENDS(Fp8Experts, "cuda");

// The run leaves out the first expert and the last, whose rows must stay as they were.
TEST_P(Fp8Experts, HoppersKernelGivesEveryResult) {
  if (ops::choose_experts(gpu_abilities(), kBf16, 16, 16).path != ops::ExpertPath::kHopper) {
    GTEST_SKIP() << "this needs a Hopper GPU and CUTLASS";
  }
  using enum ExpertProducts::Result;
  constexpr int64_t kRows = 272;
  constexpr int64_t kCols = 336;
  constexpr int kExperts = 6;
  const std::vector<int32_t> counts = {3, 0, 1, 300, 0, 65, 0, 2};
  const int64_t slots = std::reduce(counts.begin(), counts.end());
  const Table inputs = rounded_to(kE4m3, random_table(slots, kCols, kBf16, 1, 3));
  const Table outputs = rounded_to(kE5m2, random_table(slots, kRows, kBf16, 2));
  const Table weights = rounded_to(kE4m3, random_table(kExperts * kRows, kCols, kBf16, 3));
  Table new_inputs = inputs, new_outputs = outputs, gradient(weights.rows, kCols);
  for (int64_t expert = 0, first = counts[0]; expert < kExperts; first += counts[++expert]) {
    const Table x = inputs.block(first, counts[expert + 1], 0, kCols);
    const Table y = outputs.block(first, counts[expert + 1], 0, kRows);
    const Table weight = weights.block(expert * kRows, kRows, 0, kCols);
    new_outputs.add_at(first, 0, y, -1);
    new_outputs.add_at(first, 0, product(x, weight.transposed()));
    new_inputs.add_at(first, 0, x, -1);
    new_inputs.add_at(first, 0, product(y, weight));
    gradient.add_at(expert * kRows, 0, product(y.transposed(), x));
  }
  Table sum = weights;
  sum.add_at(0, 0, gradient);

  const Fp8Cast x = cast(kE4m3, inputs, counts);
  const Fp8Cast y = cast(kE5m2, outputs, counts);
  const Fp8Cast w = cast(kE4m3, weights);
  const auto expect = [&](ExpertProducts::Result result, Fp8Matrix a, Fp8Matrix b, Matrix out, bool accumulate,
                          const Table& expected) {
    kernels().of<Fp8GroupedProducts>().multiply_experts(
        {result, a, b, out, kRows, kCols, x.counts, 1, kExperts, accumulate});
    EXPECT_EQ(mismatch(device().download(out), expected, of_sums(out.type)), "") << static_cast<int>(result);
  };
  expect(kOutputs, x.straight, w.straight, device().upload(outputs, kBf16), false, new_outputs);
  expect(kInputGradient, y.straight, w.transposed, device().upload(inputs, kBf16), false, new_inputs);
  for (const DType type : {kBf16, DType::kFp32})
    expect(kWeightGradient, y.transposed, x.transposed, device().blank(type, weights.rows, kCols), false, gradient);
  expect(kWeightGradient, y.transposed, x.transposed, device().upload(weights, DType::kFp32), true, sum);
}

}  // namespace
}  // namespace spillway::test
