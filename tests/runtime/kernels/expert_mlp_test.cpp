// The experts' products that gather and gate, against double precision.

#include "runtime/kernels/expert_mlp.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/kernels/glu.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/sums.h"
#include "tests/support/hopper_test.h"

namespace spillway::test {
namespace {

constexpr DType kBf16 = DType::kBf16;
constexpr int kTopK = 2;

// Experts that are empty, that have one slot, and that end within a tile or at its edge. The run leaves out the first
// and the last, whose rows must stay as they were.
struct Case {
  Case(int64_t hidden, int64_t width, std::vector<int32_t> all_counts)
      : hidden(hidden),
        width(width),
        counts(std::move(all_counts)),
        sources(std::reduce(counts.begin(), counts.end())) {
    std::iota(sources.begin(), sources.end(), 0);
    std::ranges::sort(sources, {}, [](int32_t slot) { return RandomKey{5}.bits(slot); });
  }

  int64_t slots() const { return std::ssize(sources); }
  int64_t experts() const { return std::ssize(counts) - 2; }

  // Calls body(expert of the run, its first slot, its slots' rows of `tokens`).
  template <class Body>
  void for_each_expert(const Table& tokens, const Body& body) const {
    for (int64_t expert = 0, first = counts[0]; expert < experts(); first += counts[++expert]) {
      Table gathered(counts[expert + 1], hidden);
      for (int64_t row = 0; row < gathered.rows; ++row)
        gathered.add_at(row, 0, tokens.block(sources[first + row] / kTopK, 1, 0, hidden));
      body(expert, first, gathered);
    }
  }

  int64_t hidden, width;
  std::vector<int32_t> counts, sources;
};

// The last has several tiles for each block of a GPU.
std::vector<Case> cases() {
  std::vector<int32_t> many(kMostExperts);
  for (size_t i = 0; i < many.size(); ++i) many[i] = static_cast<int32_t>(i / 2 * i % 7 / 2 * 2);
  return {{64, 64, {1, 0, 0, 1}}, {320, 448, {3, 0, 1, 290, 0, 64, 128, 129, 256, 0, 5}}, {128, 64, many}};
}

Gated exactly(const Gating& gating, double gate, double up) {
  const auto sigmoid = [](float x) { return static_cast<float>(1 / (1 + std::exp(-static_cast<double>(x)))); };
  return gated(gating, static_cast<float>(gate), static_cast<float>(up), sigmoid);
}

class ExpertMlp : public HopperTest {
 protected:
  ExpertMlpKernels& mlp() { return kernels().of<ExpertMlpKernels>(); }
  Matrix put(const Table& table) { return device().upload(table, kBf16); }

  ExpertSlots slots_of(const Case& of, const Table& weights) {
    return {device().upload(of.counts), device().upload(of.sources),
            device().upload(weights, DType::kFp32).row<float>(0), kTopK, 1};
  }

  Workspace room_for(const Case& of) {
    const int64_t bytes = ExpertMlpKernels::cpu_workspace(kBf16, of.slots() / kTopK, of.hidden, of.width);
    return Workspace({device().blank(kBf16, 1, bytes / 2).data, static_cast<size_t>(bytes)});
  }
};
ON_EACH_BACKEND(ExpertMlp);

TEST_P(ExpertMlp, WidensAndGatesWithOrWithoutEitherResult) {
  for (const Case& of : cases()) {
    const Gating gating = of.hidden == 128 ? Gating::gelu() : Gating{};
    const Table x = random_table(of.slots() / kTopK, of.hidden, kBf16, 1);
    const Table matrices = random_table(of.experts() * 2 * of.width, of.hidden, kBf16, 2, 0.25);
    const Table weights = random_table(1, of.slots(), DType::kFp32, 3);
    Table gate_up(of.slots(), 2 * of.width);
    Table gated(of.slots(), of.width);
    const auto run = [&](Matrix first, Matrix second) {
      mlp().widen_and_gate(gating, device().upload(x, kBf16, View::kStrided), slots_of(of, weights), put(matrices),
                           first, second, room_for(of));
    };
    const std::array both = {put(gate_up), put(gated)};
    const std::array alone = {put(gate_up), put(gated)};
    run(both[0], both[1]);
    run(alone[0], {});
    run({}, alone[1]);
    const Table stored = device().download(both[0]);
    of.for_each_expert(x, [&](int64_t expert, int64_t first, const Table& rows) {
      gate_up.add_at(first, 0,
                     product(rows, matrices.block(expert * 2 * of.width, 2 * of.width, 0, of.hidden).transposed()));
      for (int64_t slot = first; slot < first + rows.rows; ++slot) {
        for (int64_t i = 0; i < of.width; ++i)
          gated(slot, i) =
              weights(0, of.sources[slot]) * exactly(gating, stored(slot, i), stored(slot, of.width + i)).value;
      }
    });
    EXPECT_EQ(mismatch(stored, gate_up, rounded(kBf16)), "") << of.width;
    EXPECT_EQ(mismatch(device().download(both[1]), gated, rounded(kBf16)), "") << of.width;
    for (const int i : {0, 1}) EXPECT_EQ(mismatch(device().download(alone[i]), device().download(both[i])), "");
    device().release();
  }
}

TEST_P(ExpertMlp, TakesAGradientBackThroughTheDownProjectionAndTheGating) {
  for (const Case& of : cases()) {
    const Gating gating = of.hidden == 128 ? Gating::gelu() : Gating{};
    // Small whole numbers make a product that bf16 holds, so it does not matter whether a backend rounds it.
    Table dy = random_table(of.slots() / kTopK, of.hidden, kBf16, 1);
    Table matrices = random_table(of.experts() * of.hidden, of.width, kBf16, 2);
    for (Table* table : {&dy, &matrices}) {
      for (double& value : table->values) value = std::round(value);
    }
    const Table weights = random_table(1, of.slots(), DType::kFp32, 3);
    const Table gate_up = random_table(of.slots(), 2 * of.width, kBf16, 4, 4);
    Table gradient = gate_up;
    Table gated(of.slots(), of.width);
    Table parts(ceil_div(of.width, ExpertMlpKernels::kPartColumns), of.slots());
    const std::array results = {put(gate_up), put(gated), device().upload(parts, DType::kFp32), put(gate_up)};
    for (const bool remakes : {false, true}) {
      mlp().gate_backward(gating, put(dy), slots_of(of, weights), put(matrices), results[remakes ? 0 : 3],
                          remakes ? results[1] : Matrix{}, results[2], room_for(of));
    }
    of.for_each_expert(dy, [&](int64_t expert, int64_t first, const Table& rows) {
      const Table of_gated = product(rows, matrices.block(expert * of.hidden, of.hidden, 0, of.width));
      for (int64_t slot = first; slot < first + rows.rows; ++slot) {
        const double weight = weights(0, of.sources[slot]);
        for (int64_t i = 0; i < of.width; ++i) {
          const Gated terms = exactly(gating, gate_up(slot, i), gate_up(slot, of.width + i));
          gated(slot, i) = weight * terms.value;
          gradient(slot, i) = of_gated(slot - first, i) * weight * terms.by_gate;
          gradient(slot, of.width + i) = of_gated(slot - first, i) * weight * terms.by_up;
          parts(i / ExpertMlpKernels::kPartColumns, of.sources[slot]) += of_gated(slot - first, i) * terms.value;
        }
      }
    });
    EXPECT_EQ(mismatch(device().download(results[0]), gradient, rounded(kBf16)), "") << of.width;
    EXPECT_EQ(mismatch(device().download(results[1]), gated, rounded(kBf16)), "") << of.width;
    EXPECT_EQ(mismatch(device().download(results[2]), parts, rounded(DType::kFp32)), "") << of.width;
    EXPECT_EQ(mismatch(device().download(results[3]), device().download(results[0])), "");
    device().release();
  }
}

TEST_P(ExpertMlp, WritesOrAddsWeightGradientsEitherWayRound) {
  for (const Case& of : cases()) {
    const Table tokens = random_table(of.slots() / kTopK, of.hidden, kBf16, 1);
    const Table sorted = random_table(of.slots(), of.width, kBf16, 2);
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(fmt::format("width {}, transposed {}", of.width, transposed));
      Table term(of.experts() * (transposed ? of.width : of.hidden), transposed ? of.hidden : of.width);
      of.for_each_expert(tokens, [&](int64_t expert, int64_t first, const Table& rows) {
        const Table own = product(rows.transposed(), sorted.block(first, rows.rows, 0, of.width));
        term.add_at(expert * term.rows / of.experts(), 0, transposed ? own.transposed() : own);
      });
      const Table before = random_table(term.rows, term.cols, kBf16, 3);
      const auto run = [&](Matrix into, bool accumulate) {
        mlp().weight_gradient(put(tokens), slots_of(of, Table(1, 1)), put(sorted), transposed, {into, accumulate, {7}},
                              room_for(of));
        return into;
      };
      const Matrix narrow = run(device().blank(kBf16, term.rows, term.cols), false);
      EXPECT_EQ(mismatch(device().download(narrow), term, rounded(kBf16)), "");
      const Matrix wide = run(device().blank(DType::kFp32, term.rows, term.cols), false);
      EXPECT_EQ(mismatch(device().download(wide), term, rounded(DType::kFp32)), "");

      const Matrix sum = put(before);
      kernels().of<SumKernels>().accumulate(narrow, sum, {7}, 0);
      EXPECT_EQ(mismatch(device().download(run(put(before), true)), device().download(sum)), "");
      term.add_at(0, 0, before);
      EXPECT_EQ(
          mismatch(device().download(run(device().upload(before, DType::kFp32), true)), term, rounded(DType::kFp32)),
          "");
      device().release();
    }
  }
}

}  // namespace
}  // namespace spillway::test
