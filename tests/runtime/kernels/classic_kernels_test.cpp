// What every backend's kernels for GPT-2 and BERT must compute.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/kernels/dropout.h"
#include "runtime/kernels/embedding.h"
#include "runtime/kernels/gelu.h"
#include "runtime/kernels/layer_norm.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

constexpr int64_t kRows = 7;
constexpr std::array<int64_t, 3> kWidths = {8, 37, 776};

class ClassicKernels : public BackendTest {};
ON_EACH_BACKEND(ClassicKernels);

TEST_P(ClassicKernels, LayerNormAndItsGradients) {
  constexpr float kEpsilon = 1e-3F;
  for_each_view([&](DType type, View view) {
    for (const int64_t width : kWidths) {
      const Table x = random_table(kRows, width, type, 1);
      const Table weight = random_table(1, width, type, 2);
      const Table bias = random_table(1, width, type, 3);
      const Table dy = random_table(kRows, width, type, 4);
      const Table addend = random_table(kRows, width, type, 5);
      const double share = 1.0 / static_cast<double>(width);
      Table y(kRows, width), dx(kRows, width), partials(3, width);
      for (int64_t row = 0; row < kRows; ++row) {
        double mean = 0, variance = kEpsilon, sum = 0, along = 0;
        for (int64_t i = 0; i < width; ++i) mean += x(row, i) * share;
        for (int64_t i = 0; i < width; ++i) variance += std::pow(x(row, i) - mean, 2) * share;
        const auto standard = [&](int64_t i) { return (x(row, i) - mean) / std::sqrt(variance); };
        for (int64_t i = 0; i < width; ++i) {
          y(row, i) = standard(i) * weight(0, i) + bias(0, i);
          partials(row % 3, i) += dy(row, i) * standard(i);
          sum += dy(row, i) * weight(0, i) * share;
          along += dy(row, i) * weight(0, i) * standard(i) * share;
        }
        for (int64_t i = 0; i < width; ++i) {
          dx(row, i) = (dy(row, i) * weight(0, i) - sum - standard(i) * along) / std::sqrt(variance);
        }
      }

      const Norm norm{device().upload(x, type, view), device().upload(weight, type), kEpsilon};
      const Matrix out = device().blank(type, kRows, width, view);
      kernels().of<LayerNormKernels>().layer_norm(norm, device().upload(bias, type), out);
      EXPECT_EQ(mismatch(device().download(out), y, rounded(type)), "");
      for (const Matrix& added : {Matrix{}, device().upload(addend, type, view)}) {
        const Matrix sums = device().blank(DType::kFp32, 3, width);
        kernels().of<LayerNormKernels>().layer_norm_backward(norm, {device().upload(dy, type, view), added, out, sums});
        if (added) dx.add_at(0, 0, addend);
        EXPECT_EQ(mismatch(device().download(out), dx, rounded(type)), "");
        EXPECT_EQ(mismatch(device().download(sums), partials, rounded(DType::kFp32)), "");
      }
    }
  });
}

double gelu(Gelu kind, double x) {
  if (kind == Gelu::kErf) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

TEST_P(ClassicKernels, BothGelusAndTheirGradients) {
  for_each_view([&](DType type, View view) {
    for (const Gelu kind : {Gelu::kErf, Gelu::kTanh}) {
      for (const int64_t width : kWidths) {
        Table x = random_table(kRows, width, type, 1, 4);
        x(0, 0) = -200;  // Its exponential overflows.
        const Table dy = random_table(kRows, width, type, 2);
        Table y = x, dx = x;
        for (size_t i = 0; i < x.values.size(); ++i) {
          y.values[i] = gelu(kind, x.values[i]);
          dx.values[i] = dy.values[i] * (gelu(kind, x.values[i] + 1e-5) - gelu(kind, x.values[i] - 1e-5)) / 2e-5;
        }
        const Matrix in = device().upload(x, type, view);
        const Matrix out = device().blank(type, kRows, width, view);
        kernels().of<GeluKernels>().gelu(kind, in, out);
        EXPECT_EQ(mismatch(device().download(out), y, rounded(type)), "");
        kernels().of<GeluKernels>().gelu_backward(kind, in, device().upload(dy, type, view), in);
        EXPECT_EQ(mismatch(device().download(in), dx, rounded(type)), "");
      }
    }
  });
}

TEST_P(ClassicKernels, DropoutDependsOnTheTokenAndNotOnTheCall) {
  for_each_view([&](DType type, View view) {
    for (const int64_t width : kWidths) {
      const Dropout all{0.3F, {5}, 100, kRows};
      const Table x = random_table(kRows, width, type, 1);
      const Table addend = random_table(kRows, width, type, 2);
      Table expected = addend;
      for (int64_t row = 0; row < kRows; ++row) {
        for (int64_t i = 0; i < width; ++i) expected(row, i) += x(row, i) * all.factor(all.row_key(row), i);
      }
      const Matrix values = device().upload(x, type, view);
      const Matrix added = device().upload(addend, type, view);
      for (const auto& [first, count] : {std::pair(0, 3), std::pair(3, 4)}) {
        const Matrix part = values.row_range(first, count);
        kernels().of<DropoutKernels>().dropout(part, {all.rate, all.key, all.first_token + first, count},
                                               added.row_range(first, count), part);
      }
      EXPECT_EQ(mismatch(device().download(values), expected, rounded(type)), "");
    }
  });
}

TEST_P(ClassicKernels, DropoutKeepsTheMeanAndTreatsEachTokenAndHeadApart) {
  const Matrix ones = device().upload(Table(4, 50000, 1), DType::kFp32);
  kernels().of<DropoutKernels>().dropout(ones, {0.1F, {1}, 0, 2}, {}, ones);
  const Table kept = device().download(ones);
  const Table together = product(kept, kept.transposed(), 1.0 / 50000);
  for (int a = 0; a < 4; ++a) {
    for (int b = 0; b < 4; ++b) EXPECT_NEAR(together(a, b), a == b ? 1 / 0.9 : 1, 0.01);
  }
}

TEST_P(ClassicKernels, SumByPositionWritesEveryRowOrAddsToIt) {
  const std::vector<int32_t> starts = {0, 2, 3, kRows};
  for_each_view([&](DType type, View view) {
    for (const DType sum_type : {type, DType::kFp32}) {
      const Table x = random_table(kRows, 37, type, 1);
      Table sums(6, 37);
      for (int row = 0; row < 3; ++row) sums.add_at(0, 0, x.block(starts[row], starts[row + 1] - starts[row], 0, 37));
      const Matrix out = device().blank(sum_type, 6, 37);
      const RowStarts rows{device().upload(starts), 3, 6};
      kernels().of<EmbeddingKernels>().sum_by_position(device().upload(x, type, view), rows, {out});
      EXPECT_EQ(mismatch(device().download(out), sums, rounded(sum_type)), "");
      sums.add_at(0, 0, device().download(out));
      kernels().of<EmbeddingKernels>().sum_by_position(device().upload(x, type, view), rows, {out, true, {1}});
      EXPECT_EQ(mismatch(device().download(out), sums, rounded(sum_type, 2)), "");
    }
  });
}

}  // namespace
}  // namespace spillway::test
