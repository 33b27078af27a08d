// What every backend's element-wise kernels, norms and softmaxes must compute.

#include <algorithm>
#include <cmath>

#include "runtime/kernels/basic.h"
#include "runtime/kernels/embedding.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/loss.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/rope.h"
#include "runtime/kernels/softmax.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

constexpr int64_t kRows = 5;
constexpr std::array<int64_t, 5> kWidths = {1, 8, 37, 576, 2056};

class RowKernels : public BackendTest {};
ON_EACH_BACKEND(RowKernels);

TEST_P(RowKernels, FillWritesJustItsBytes) {
  const Matrix matrix = device().upload(Table(1, 700001, 3), DType::kBf16);
  kernels().of<BasicKernels>().fill(matrix.columns(1, 0).data, 2 * 699999, 0);
  Table expected(1, 700001);
  expected(0, 0) = expected(0, 700000) = 3;
  EXPECT_EQ(mismatch(device().download(matrix), expected), "");
}

TEST_P(RowKernels, CopyRoundsToNearest) {
  for_each_view([&](DType from, View view) {
    for (const DType to : kTypes) {
      for (const int64_t width : {37, 576}) {
        const Matrix out = device().blank(to, kRows, width, view);
        kernels().of<BasicKernels>().copy(device().upload(random_table(kRows, width, from, 1), from, view), out);
        const Table expected = device().download(device().upload(random_table(kRows, width, from, 1), to));
        EXPECT_EQ(mismatch(device().download(out), expected), "") << name_of(to);
      }
    }
  });
}

TEST_P(RowKernels, AddWorksInPlaceToo) {
  for_each_view([&](DType type, View view) {
    for (const int64_t width : kWidths) {
      Table sum = random_table(kRows, width, type, 1);
      const Matrix a = device().upload(sum, type, view);
      const Matrix b = device().upload(random_table(kRows, width, type, 2), type);
      sum.add_at(0, 0, device().download(b));
      for (const Matrix& out : {device().blank(type, kRows, width, view), a}) {
        kernels().of<BasicKernels>().add(a, b, out);
        EXPECT_EQ(mismatch(device().download(out), sum, rounded(type)), "");
      }
    }
  });
}

TEST_P(RowKernels, EmbedLooksUpRows) {
  const std::vector<int32_t> ids = {10, 0, 3, 3, 10};
  for_each_view([&](DType type, View view) {
    for (const int64_t width : kWidths) {
      const Table table = random_table(11, width, type, 1);
      Table expected(kRows, width);
      for (int64_t row = 0; row < kRows; ++row) expected.add_at(row, 0, table.block(ids[row], 1, 0, width));
      const Matrix out = device().blank(type, kRows, width, view);
      kernels().of<EmbeddingKernels>().embed(device().upload(ids), device().upload(table, type), out);
      EXPECT_EQ(mismatch(device().download(out), expected), "");
    }
  });
}

TEST_P(RowKernels, SwigluAndItsGradient) {
  for_each_view([&](DType type, View view) {
    for (const int64_t width : kWidths) {
      Table gate_up = random_table(kRows, 2 * width, type, 1, 4);
      gate_up(0, 0) = -200;  // Its exponential overflows.
      const Table dy = random_table(kRows, width, type, 2);
      Table y(kRows, width);
      Table dx(kRows, 2 * width);
      for (int64_t row = 0; row < kRows; ++row) {
        for (int64_t i = 0; i < width; ++i) {
          const double gate = gate_up(row, i);
          const double sigmoid = 1 / (1 + std::exp(-gate));
          y(row, i) = gate * sigmoid * gate_up(row, width + i);
          dx(row, i) = dy(row, i) * gate_up(row, width + i) * (sigmoid + gate * sigmoid * (1 - sigmoid));
          dx(row, width + i) = dy(row, i) * gate * sigmoid;
        }
      }
      const Matrix in = device().upload(gate_up, type, view);
      const Matrix out = device().blank(type, kRows, width, view);
      const Matrix gradient = device().blank(type, kRows, 2 * width, view);
      kernels().of<GluKernels>().glu({}, in, out);
      kernels().of<GluKernels>().glu_backward({}, in, device().upload(dy, type), gradient, {});
      EXPECT_EQ(mismatch(device().download(out), y, rounded(type)), "");
      EXPECT_EQ(mismatch(device().download(gradient), dx, rounded(type)), "");
      const Matrix again = device().upload(dy, type, view);
      kernels().of<GluKernels>().glu_backward({}, in, again, in, again);
      EXPECT_EQ(mismatch(device().download(in), dx, rounded(type)), "");
      EXPECT_EQ(mismatch(device().download(again), device().download(out)), "");
    }
  });
}

TEST_P(RowKernels, RotateTurnsEachPairAndLeavesOtherColumns) {
  const std::vector<int32_t> positions = {0, 1, 2, 777, 131071};
  for_each_view([&](DType type, View view) {
    for (const int64_t pairs : {3, 8, 64, kMostRopePairs}) {
      std::vector<float> frequencies(pairs);
      for (int64_t i = 0; i < pairs; ++i) frequencies[i] = static_cast<float>(std::pow(1e4, -1.0 * i / pairs));
      const int64_t width = 5 * 2 * pairs;
      const Table x = random_table(kRows, width + 8, type, 1);
      for (const bool inverse : {false, true}) {
        Table expected = x;
        for (int64_t row = 0; row < kRows; ++row) {
          for (int64_t pair = 0; pair < width / 2; ++pair) {
            const int64_t i = pair / pairs * 2 * pairs + pair % pairs;
            // The angle is rounded to fp32, as in transformers.
            const double angle = static_cast<float>(positions[row]) * frequencies[pair % pairs] * (inverse ? -1.0 : 1);
            expected(row, i) = 1.25 * (x(row, i) * std::cos(angle) - x(row, i + pairs) * std::sin(angle));
            expected(row, i + pairs) = 1.25 * (x(row, i) * std::sin(angle) + x(row, i + pairs) * std::cos(angle));
          }
        }
        const Matrix heads = device().upload(x, type, view);
        kernels().of<RopeKernels>().rotate(heads.columns(0, width), {frequencies, 1.25F},
                                           {device().upload(positions), {}, static_cast<int>(2 * pairs), 0, inverse});
        EXPECT_EQ(mismatch(device().download(heads), expected, rounded(type)), "") << pairs << " pairs";
      }
    }
  });
}

struct NormReference {
  NormReference(const Table& x, const Table& weight, double epsilon, const Table& dy, int64_t lanes)
      : y(x.rows, x.cols), dx(x.rows, x.cols), partials(lanes, weight.cols) {
    const int64_t width = weight.cols;
    for (int64_t run = 0; run < x.rows * x.cols / width; ++run) {
      const double* in = &x.values[run * width];
      const double* gradient = &dy.values[run * width];
      double squares = 0;
      double along = 0;
      for (int64_t i = 0; i < width; ++i) {
        squares += in[i] * in[i];
        along += gradient[i] * weight(0, i) * in[i];
      }
      const double rms = std::sqrt(squares / width + epsilon);
      for (int64_t i = 0; i < width; ++i) {
        y.values[run * width + i] = in[i] / rms * weight(0, i);
        dx.values[run * width + i] = gradient[i] * weight(0, i) / rms - in[i] * along / (width * rms * rms * rms);
        partials(run % lanes, i) += gradient[i] * in[i] / rms;
      }
    }
  }

  Table y, dx, partials;
};

TEST_P(RowKernels, NormAndItsGradients) {
  struct Case {
    int64_t rows, runs_a_row, width, lanes;
  };
  for (const Case& c : {Case{37, 6, 16, 50}, Case{9, 5, 128, 7}, Case{3, 2, 6, 9}, Case{7, 1, 37, 3},
                        Case{7, 1, 576, 3}, Case{3, 1, 4096, 2}, Case{3, 1, 5120, 4}, Case{3, 1, 12288, 2}}) {
    for_each_view([&](DType type, View view) {
      if (view == View::kUnaligned && c.width > 8192) return;  // The GPU refuses these, and no model has them.
      SCOPED_TRACE(c.width);
      const int64_t cols = c.runs_a_row * c.width;
      const Table x = random_table(c.rows, cols, type, 1, 3);
      const Table weight = random_table(1, c.width, type, 2);
      const Table dy = random_table(c.rows, cols, type, 3);
      NormReference expected(x, weight, 0.125, dy, c.lanes);

      const Norm norm{device().upload(x, type, view), device().upload(weight, type), 0.125F};
      const Matrix out = device().blank(type, c.rows, cols, view);
      kernels().of<NormKernels>().rms_norm(norm, out, {});
      EXPECT_EQ(mismatch(device().download(out), expected.y, rounded(type)), "");

      for (const Matrix& addend : {Matrix{}, device().upload(random_table(c.rows, cols, type, 4), type, view)}) {
        if (addend) expected.dx.add_at(0, 0, device().download(addend));
        const NormGradients gradients{device().upload(dy, type, view), addend, device().blank(type, c.rows, cols, view),
                                      device().blank(DType::kFp32, c.lanes, c.width)};
        kernels().of<NormKernels>().rms_norm_backward(norm, gradients);
        EXPECT_EQ(mismatch(device().download(gradients.of_input), expected.dx, rounded(type)), "");
        EXPECT_EQ(mismatch(device().download(gradients.partials), expected.partials, rounded(DType::kFp32)), "");
      }
    });
  }
}

// Replaces a row by its softmax over [begin, end), and returns the logarithm of the normaliser.
double softmax_row(Table& table, int64_t row, int64_t begin, int64_t end) {
  double* x = &table(row, 0);
  const double largest = *std::max_element(x + begin, x + end);
  double sum = 0;
  for (int64_t i = begin; i < end; ++i) sum += std::exp(x[i] - largest);
  for (int64_t i = 0; i < table.cols; ++i) x[i] = i >= begin && i < end ? std::exp(x[i] - largest) / sum : 0;
  return largest + std::log(sum);
}

TEST_P(RowKernels, CrossEntropyAndItsGradient) {
  for (const int32_t width : {2, 96, 5001, 70000}) {
    const std::vector<int32_t> labels = {0, -100, width - 1, width / 2};
    for_each_view([&](DType type, View view) {
      Table logits = random_table(4, width, type, 1, 8);
      logits(3, 0) = 3008;  // Its exponential overflows.
      Table losses(4, 1);
      Table gradient(4, width);
      const Matrix in = device().upload(logits, type, view);
      for (const int64_t row : {0, 2, 3}) {
        const double target = logits(row, labels[row]);
        losses(row, 0) = softmax_row(logits, row, 0, width) - target;
        logits(row, labels[row]) -= 1;
        gradient.add_at(row, 0, logits.block(row, 1, 0, width), 512);
      }
      const Matrix out = device().blank(DType::kFp32, 4, 1);
      kernels().of<LossKernels>().cross_entropy({in, device().upload(labels)}, {512}, out.row<float>(0));
      EXPECT_EQ(mismatch(device().download(out), losses, {.relative = 1e-6, .absolute = 1e-5}), "") << width;
      EXPECT_EQ(mismatch(device().download(in), gradient, rounded(type)), "") << width;
    });
  }
}

TEST_P(RowKernels, SoftmaxKeepsToItsBand) {
  for (const CausalBand& band :
       {CausalBand{1, 0, 0}, CausalBand{7, 0, 0}, CausalBand{7, 300, 0}, CausalBand{9, 4, 5}}) {
    for_each_view([&](DType type, View view) {
      const int64_t keys = band.first_query + band.queries;
      Table expected = random_table(2 * band.queries, keys, DType::kFp32, 1, 6);
      const Matrix scores = device().upload(expected, DType::kFp32, view);
      for (int64_t row = 0; row < expected.rows; ++row) {
        const int64_t end = band.first_query + row % band.queries + 1;
        softmax_row(expected, row, band.window > 0 ? std::max<int64_t>(0, end - band.window) : 0, end);
      }
      const Matrix probabilities = device().blank(type, expected.rows, keys, view);
      kernels().of<SoftmaxKernels>().softmax(scores, band, probabilities, {});
      const Table p = device().download(probabilities);
      EXPECT_EQ(mismatch(p, expected, rounded(type)), "");

      const Table dp = random_table(p.rows, keys, DType::kFp32, 2);
      for (int64_t row = 0; row < p.rows; ++row) {
        const Table weights = p.block(row, 1, 0, keys);
        const double mean =
            product(weights, dp.block(row, 1, 0, keys).transposed())(0, 0) / product(weights, Table(keys, 1, 1))(0, 0);
        for (int64_t i = 0; i < keys; ++i) expected(row, i) = p(row, i) * (dp(row, i) - mean);
      }
      kernels().of<SoftmaxKernels>().softmax_backward(device().upload(dp, DType::kFp32, view), probabilities, {});
      EXPECT_EQ(mismatch(device().download(probabilities), expected, {roundoff(type), 0, 1e-6}), "");
    });
  }
}

}  // namespace
}  // namespace spillway::test
