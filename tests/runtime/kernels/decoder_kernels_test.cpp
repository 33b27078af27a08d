// The variants of the row kernels that only some families take.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/kernels/expert_terms.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/loss.h"
#include "runtime/kernels/norm.h"
#include "runtime/kernels/rope.h"
#include "runtime/kernels/scale.h"
#include "runtime/kernels/slots.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

constexpr int64_t kRows = 11;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// References give only values, and their slopes are measured.
template <class Function>
double slope(const Function& function, double x) {
  constexpr double kStep = 1e-6;
  return (function(x + kStep) - function(x - kStep)) / (2 * kStep);
}

class DecoderKernels : public BackendTest {
 protected:
  std::string differs(const Matrix& actual, const Table& expected) {
    return mismatch(device().download(actual), expected, rounded(actual.type));
  }
};
ON_EACH_BACKEND(DecoderKernels);

TEST_P(DecoderKernels, GeluGatingAndClampedInterleavedGating) {
  for (const bool clamped : {false, true}) {
    const Gating gating = clamped ? Gating{1.702F, 0, 2.01F, 1, true} : Gating::gelu();
    const auto reference = [&](double gate, double up) {
      if (!clamped)
        return gate / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3)))) * up;
      gate = std::min<double>(gate, gating.limit);
      return gate * sigmoid(1.702 * gate) * (std::clamp<double>(up, -gating.limit, gating.limit) + 1);
    };
    for_each_view([&](DType type, View view) {
      for (const int64_t width : {3, 72}) {
        const Table in = random_table(kRows, 2 * width, type, 1, 4);
        const Table dy = random_table(kRows, width, type, 2);
        Table y(kRows, width);
        Table dx(kRows, 2 * width);
        for (int64_t row = 0; row < kRows; ++row) {
          for (int64_t i = 0; i < width; ++i) {
            const int64_t gate = clamped ? 2 * i : i;
            const int64_t up = clamped ? gate + 1 : width + i;
            y(row, i) = reference(in(row, gate), in(row, up));
            dx(row, gate) = dy(row, i) * slope([&](double x) { return reference(x, in(row, up)); }, in(row, gate));
            dx(row, up) = dy(row, i) * slope([&](double x) { return reference(in(row, gate), x); }, in(row, up));
          }
        }
        const Matrix gate_up = device().upload(in, type, view);
        const Matrix out = device().blank(type, kRows, width, view);
        const Matrix again = device().upload(dy, type, view);
        kernels().of<GluKernels>().glu(gating, gate_up, out);
        kernels().of<GluKernels>().glu_backward(gating, gate_up, again, gate_up, again);
        EXPECT_EQ(differs(out, y), "");
        EXPECT_EQ(differs(gate_up, dx), "");
        EXPECT_EQ(mismatch(device().download(again), device().download(out)), "");
      }
    });
  }
}

TEST_P(DecoderKernels, GatingWeightedBySlot) {
  const std::vector<int32_t> places = {3, 0, 10, 7, 1, 9, 2, 8, 4, 6, 5};
  const auto silu = [](double x) { return x * sigmoid(x); };
  for_each_view([&](DType type, View view) {
    for (const int64_t width : {3, 520}) {
      const Table in = random_table(kRows, 2 * width, type, 1, 4);
      const Table dy = random_table(kRows, width, type, 2);
      const Table weights = random_table(1, kRows, DType::kFp32, 3);
      Table y(kRows, width);
      Table dx(kRows, 2 * width);
      Table of_weights(1, kRows);
      for (int64_t slot = 0; slot < kRows; ++slot) {
        for (int64_t i = 0, row = places[slot]; i < width; ++i) {
          y(row, i) = silu(in(row, i)) * in(row, width + i) * weights(0, slot);
          dx(row, i) = dy(row, i) * weights(0, slot) * slope(silu, in(row, i)) * in(row, width + i);
          dx(row, width + i) = dy(row, i) * weights(0, slot) * silu(in(row, i));
          of_weights(0, slot) += dy(row, i) * silu(in(row, i)) * in(row, width + i);
        }
      }
      const Slots slots{device().upload(places), 1, device().upload(weights, DType::kFp32).row<float>(0)};
      const Matrix gate_up = device().upload(in, type, view);
      const Matrix out = device().blank(type, kRows, width, view);
      const Matrix again = device().upload(dy, type, view);
      const Matrix sums = device().blank(DType::kFp32, 1, kRows);
      kernels().of<SlotKernels>().weighted_glu({}, gate_up, slots, out);
      kernels().of<SlotKernels>().weighted_glu_backward({}, gate_up, slots, again, sums.row<float>(0), true);
      EXPECT_EQ(differs(out, y) + differs(gate_up, dx) + differs(sums, of_weights), "");
      EXPECT_EQ(mismatch(device().download(again), device().download(out)), "");
    }
  });
}

TEST_P(DecoderKernels, ASigmoidGateForEachElementOrEachRow) {
  for_each_view([&](DType type, View view) {
    for (const auto& [width, gates] : {std::pair{37, 37}, {520, 520}, {37, 1}, {520, 1}}) {
      const Table x = random_table(kRows, width, type, 1);
      const Table gate = random_table(kRows, gates, type, 2, 3);
      const Table dy = random_table(kRows, width, type, 3);
      Table y(kRows, width);
      Table dx(kRows, width);
      Table of_gate(kRows, gates);
      for (int64_t row = 0; row < kRows; ++row) {
        for (int64_t i = 0; i < width; ++i) {
          y(row, i) = x(row, i) * sigmoid(gate(row, i % gates));
          dx(row, i) = dy(row, i) * sigmoid(gate(row, i % gates));
          of_gate(row, i % gates) += dy(row, i) * x(row, i) * slope(sigmoid, gate(row, i % gates));
        }
      }
      const auto put = [&](const Table& table) { return device().upload(table, type, view); };
      const auto blank = [&](int64_t cols) { return device().blank(type, kRows, cols, view); };
      const std::array out = {blank(width), blank(width), blank(gates)};
      kernels().of<GluKernels>().sigmoid_gate(put(x), put(gate), out[0]);
      kernels().of<GluKernels>().sigmoid_gate_backward(put(x), put(gate), put(dy), out[1], out[2]);
      EXPECT_EQ(differs(out[0], y) + differs(out[1], dx) + differs(out[2], of_gate), "");
    }
  });
}

TEST_P(DecoderKernels, ScaleMovesRunsAndLeavesTheGaps) {
  for_each_view([&](DType type, View view) {
    for (const int64_t run : {3, 16}) {
      const Table x = random_table(kRows, 5 * run, type, 1);
      Table sum = random_table(kRows, 7 * run, type, 2);
      const Matrix out = device().upload(sum, type, view);
      for (int64_t i = 0; i < 3; ++i) sum.add_at(0, 3 * i * run, x.block(0, kRows, 2 * i * run, run), 0.75);
      kernels().of<ScaleKernels>().scale({device().upload(x, type, view), out, out, 0.5F,
                                          device().upload(Table(1, 1, 1.5), type), run, 3, 2 * run, 3 * run});
      EXPECT_EQ(differs(out, sum), "");
    }
  });
}

// Two runs with a gap, where each is one rank's half of a run that is twice as wide.
TEST_P(DecoderKernels, ANormWithAnOffsetAScaleAndAnAddendOverRunsThatRanksShare) {
  for_each_view([&](DType type, View view) {
    for (const int64_t run : {6, 256}) {
      const Table x = random_table(kRows, 3 * run, type, 1);
      const Table weight = random_table(1, run, type, 2);
      const Table dy = random_table(kRows, 2 * run, type, 3);
      Table y = random_table(kRows, 2 * run, type, 4);
      Table dx = random_table(kRows, 3 * run, type, 5);
      const Matrix out = device().upload(y, type, view);
      const Matrix of_x = device().upload(dx, type, view);
      Table sums(2 * kRows, 2);
      Table of_weight(1, run);
      for (int64_t index = 0; index < sums.rows; ++index) {
        const auto at = [&, index](auto& table, int64_t i) -> decltype(auto) {
          return table(index / 2, index % 2 * (table.cols - run) + i);
        };
        const auto gain = [&](int64_t i) { return 0.5 * (1 + weight(0, i)); };
        for (int64_t i = 0; i < run; ++i) {
          sums(index, 0) += at(x, i) * at(x, i);
          sums(index, 1) += at(x, i) * at(dy, i) * gain(i);
        }
        const double rms = std::sqrt(sums(index, 0) / (2.0 * run) + 0.125);
        for (int64_t i = 0; i < run; ++i) {
          at(y, i) += at(x, i) / rms * gain(i);
          at(dx, i) += at(dy, i) * gain(i) / rms - at(x, i) * sums(index, 1) / (2.0 * run * std::pow(rms, 3));
          of_weight(0, i) += 0.5 * at(dy, i) * at(x, i) / rms;
        }
      }
      Norm norm{device().upload(x, type, view), device().upload(weight, type), 0.125F, 1, 0.5F, 2 * run, 2 * run};
      const Matrix measured = device().blank(DType::kFp32, sums.rows, 2);
      const NormGradients gradients{device().upload(dy, type, view), of_x, of_x, device().blank(DType::kFp32, 1, run)};
      kernels().of<NormKernels>().sum_runs(norm, gradients.of_output, measured.row<float>(0));
      norm.sums = measured.row<float>(0);
      kernels().of<NormKernels>().rms_norm(norm, out, out);
      kernels().of<NormKernels>().rms_norm_backward(norm, gradients);
      EXPECT_EQ(differs(measured, sums) + differs(out, y) + differs(of_x, dx) + differs(gradients.partials, of_weight),
                "");
    }
  });
}

TEST_P(DecoderKernels, RopeTurnsPartOfAHeadByItsRowsLengthAndGrowsQueries) {
  const std::vector<int32_t> starts = {0, 1, 4, 8, 11};
  const std::vector<int32_t> positions = {0, 0, 1, 2, 0, 1, 2, 3, 0, 1, 2};
  for_each_view([&](DType type, View view) {
    for (const auto& [pairs, size] : {std::pair{3, 10}, {8, 40}}) {
      const Rotary rotary{std::vector<float>(pairs, 0.5F), 1, 3, std::vector<float>(pairs, 0.125F), 0.25F};
      const Table x = random_table(kRows, 3 * size, type, 1);
      Table y = x;
      for (int64_t token = 0; token < kRows; ++token) {
        const double angle = positions[token] * (token >= 4 && token < 8 ? 0.125 : 0.5);
        for (int64_t pair = 0; pair < 3 * pairs; ++pair) {
          const int64_t i = pair / pairs * size + pair % pairs;
          const double factor = pair < 2 * pairs && positions[token] == 3 ? 1 + 0.25 * std::log(2) : 1;
          y(token, i) = factor * (x(token, i) * std::cos(angle) - x(token, i + pairs) * std::sin(angle));
          y(token, i + pairs) = factor * (x(token, i) * std::sin(angle) + x(token, i + pairs) * std::cos(angle));
        }
      }
      const Matrix heads = device().upload(x, type, view);
      kernels().of<RopeKernels>().rotate(heads, rotary,
                                         {device().upload(positions), {device().upload(starts), 4}, size, 2});
      EXPECT_EQ(differs(heads, y), "");
    }
  });
}

// Three heads with gaps between them, which turn whole or in part.
TEST_P(DecoderKernels, ANormThatRotatesIsTheNormAndThenRope) {
  const std::vector<int32_t> positions = {0, 0, 1, 2, 0, 1, 2, 3, 70000, 1, 2};
  for_each_view([&](DType type, View view) {
    for (const auto& [pairs, size] : {std::pair{3, 10}, {8, 40}, {64, 128}, {256, 512}}) {
      Rotary rotary{std::vector<float>(pairs), 1.25F};
      for (int i = 0; i < pairs; ++i) rotary.frequencies[i] = 1 / static_cast<float>(1 + i);
      Rotation rotation{.positions = device().upload(positions), .head_size = size};
      const Table x = random_table(kRows, 5 * size, type, 1);
      const Table weight = random_table(1, size, type, 2);
      const Table dy = random_table(kRows, 3 * size, type, 3);
      const auto results = [&, width = size, turned = pairs](DType in, bool joined) {
        Norm norm{device().upload(x, in, view), device().upload(weight, in), 0.125F, 1, 1, 2 * width};
        const Matrix out = device().blank(in, kRows, dy.cols, view);
        const NormGradients gradients{
            device().upload(dy, in, view), {}, device().upload(x, in, view), device().blank(DType::kFp32, 2, width)};
        auto& rope = kernels().of<RopeKernels>();
        if (joined) {
          norm.turns = device().blank(DType::kFp32, kRows, 2 * turned);
          rope.tabulate(rotary, rotation.positions, norm.turns);
        }
        kernels().of<NormKernels>().rms_norm(norm, out, {});
        for (const bool inverse : {false, true}) {
          rotation.inverse = inverse;
          if (!joined) rope.rotate(inverse ? gradients.of_output : out, rotary, rotation);
        }
        kernels().of<NormKernels>().rms_norm_backward(norm, gradients);
        return std::array{device().download(out), device().download(gradients.of_input),
                          device().download(gradients.partials)};
      };
      const std::array actual = results(type, true);
      const std::array expected = results(DType::kFp32, false);
      for (const int i : {0, 1, 2})
        EXPECT_EQ(mismatch(actual[i], expected[i], rounded(i < 2 ? type : DType::kFp32)), "");
    }
  });
}

TEST_P(DecoderKernels, CappedLogitsOfSomeTokens) {
  const std::vector<int32_t> tokens = {1, 3};
  const std::vector<int32_t> labels = {-100, 5, -100, 0};
  const std::vector<float> weights = {9, 2, 9, -3};
  const auto capped = [](double x) { return 4 * std::tanh(x / 4); };
  for_each_view([&](DType type, View view) {
    for (const bool split : {false, true}) {
      Table logits = random_table(2, 96, type, 1, 12);
      logits(0, 1) = 1024;
      Table losses(4, 1);
      Table gradient(2, 96);
      for (int64_t row = 0; row < 2; ++row) {
        const int32_t token = tokens[row];
        double sum = 0;
        for (int64_t i = 0; i < 96; ++i) sum += std::exp(capped(logits(row, i)));
        losses(token, 0) = std::log(sum) - capped(logits(row, labels[token]));
        for (int64_t i = 0; i < 96; ++i) {
          const double miss = std::exp(capped(logits(row, i))) / sum - (i == labels[token] ? 1 : 0);
          gradient(row, i) = weights[token] * miss * slope(capped, logits(row, i));
        }
      }
      const LogitShare share{device().upload(logits, type, view), device().upload(labels), 0, device().upload(tokens),
                             4};
      const Matrix out = device().upload(Table(4, 1), DType::kFp32);
      auto& loss = kernels().of<LossKernels>();
      if (split) {
        auto* summaries = device().upload(std::vector<LogitSummary>(2));
        loss.summarize_logits(share, summaries);
        loss.split_cross_entropy(share, summaries, 1, {1, device().upload(weights)}, out.row<float>(0));
      } else {
        loss.cross_entropy(share, {1, device().upload(weights)}, out.row<float>(0));
      }
      EXPECT_EQ(differs(out, losses) + differs(share.logits, gradient), "");
    }
  });
}

TEST_P(DecoderKernels, ExpertsBiasesAndScales) {
  std::vector<int32_t> counts(40);
  counts[0] = 3;
  counts[2] = 150;
  counts[39] = 17;
  std::vector<int32_t> experts;
  for (int32_t expert = 0; expert < 40; ++expert) experts.insert(experts.end(), counts[expert], expert);
  const int64_t slots = std::ssize(experts);
  for_each_view([&](DType type, View view) {
    auto& terms = kernels().of<ExpertTermKernels>();
    for (const int64_t width : {5, 264}) {
      const Table x = random_table(slots + 2, width, type, 1);  // With room that is not in use.
      const Table biases = random_table(40, width, type, 2);
      Table y = x;
      Table sums(40, width);
      for (int64_t slot = 0; slot < slots; ++slot) {
        y.add_at(slot, 0, biases.block(experts[slot], 1, 0, width));
        sums.add_at(experts[slot], 0, x.block(slot, 1, 0, width));
      }
      const Matrix sorted = device().upload(x, type, view);
      const Matrix summed = device().blank(DType::kFp32, 40, width);
      terms.sum_by_expert(sorted, device().upload(counts), summed);
      terms.add_biases(sorted, device().upload(counts), device().upload(biases, type));
      EXPECT_EQ(differs(summed, sums) + differs(sorted, y), "");
    }
    const Table weights = random_table(2, slots, DType::kFp32, 3);
    const Table scales = random_table(1, 40, type, 4);
    Table scaled(1, slots);
    Table sums(1, 40);
    for (int64_t slot = 0; slot < slots; ++slot) {
      scaled(0, slot) = weights(0, slot) * scales(0, experts[slot]);
      sums(0, experts[slot]) += weights(0, slot) * weights(1, slot);
    }
    const Matrix in = device().upload(weights, DType::kFp32);
    const std::array out = {device().blank(DType::kFp32, 1, slots), device().blank(DType::kFp32, 1, 40)};
    const std::span<const int32_t> of_slots(device().upload(experts), experts.size());
    terms.scale_slots(in.row<float>(0), of_slots, device().upload(scales, type), out[0].row<float>(0));
    terms.sum_slots(in.row<float>(0), in.row<float>(1), of_slots, {out[1].row<float>(0), 40});
    EXPECT_EQ(differs(out[0], scaled) + differs(out[1], sums), "");
  });
}

}  // namespace
}  // namespace spillway::test
