// The dense products that take adapters and gating along, against double precision.

#include "runtime/kernels/fused_products.h"

#include <cmath>

#include "runtime/kernels/glu.h"
#include "tests/support/hopper_test.h"

namespace spillway::test {
namespace {

constexpr DType kBf16 = DType::kBf16;

// Of -1, 0 and 1, whose products bf16 holds. So it does not matter where a backend rounds.
Table small_integers(int64_t rows, int64_t cols, uint64_t seed) {
  Table table = random_table(rows, cols, kBf16, seed);
  for (double& value : table.values) value = std::round(value);
  return table;
}

struct Case {
  int64_t tokens, depth, width, rank;

  std::string name() const { return fmt::format("{} tokens, {} x {}, rank {}", tokens, depth, width, rank); }
  Gating gating() const { return depth == 128 ? Gating::gelu() : Gating{}; }
};

class FusedProducts : public HopperTest {
 protected:
  // Tiles that end early either way, and fewer and more steps than a tile has pieces. In the last, a GPU's blocks have
  // several tiles each, in several bands.
  static std::vector<Case> cases() {
    return {{1, 64, 64, 0},
            {129, 1280, 448, 8},
            {300, 128, 192, 136},
            {257, 64, 64, 48},
            {on_gpu() ? 3400 : 1100, 64, on_gpu() ? 2624 : 64, 16}};
  }

  FusedProductKernels& fused() { return kernels().of<FusedProductKernels>(); }
  Matrix put(const Table& table) { return device().upload(table, kBf16, View::kStrided); }
  Matrix blank(int64_t rows, int64_t cols) { return device().blank(kBf16, rows, cols, View::kStrided); }

  // With its exact result, which has `cols` columns.
  std::pair<FusedProduct, Table> make(const Case& of, int64_t cols, bool forward) {
    const auto term = [&](int64_t depth, Matrix& left, Matrix& right) {
      const Table x = small_integers(of.tokens, depth, 1);
      const Table weight = small_integers(depth, cols, 2);
      left = put(x);
      right = put(forward ? weight.transposed() : weight);
      return product(x, weight);
    };
    FusedProduct made;
    Table result = term(of.depth, made.x, made.weight);
    if (of.rank > 0) result.add_at(0, 0, term(of.rank, made.thin, made.thin_weight));
    return {made, result};
  }

  Workspace room_for(const Case& of) {
    const int64_t bytes = FusedProductKernels::cpu_workspace(kBf16, of.tokens, 2 * of.width);
    return Workspace({device().blank(kBf16, 1, bytes / 2).data, static_cast<size_t>(bytes)});
  }
};
ON_EACH_BACKEND(FusedProducts);

TEST_P(FusedProducts, SpreadScaledPartsAmongZeros) {
  const Table first = random_table(70, 3, kBf16, 1);
  const Table second = random_table(64, 13, kBf16, 2);
  Table expected(192, 16);
  expected.add_at(0, 0, first, 0.3F);
  expected.add_at(128, 3, second, 2);
  const Matrix out = device().blank(kBf16, expected.rows, expected.cols);
  fused().spread(std::array{ThinPart{put(first), 0, 0, 0.3F}, ThinPart{put(second), 128, 3, 2}}, out);
  EXPECT_EQ(mismatch(device().download(out), expected, rounded(kBf16)), "");
}

TEST_P(FusedProducts, AddBothTermsToAnAddendOrABias) {
  for (const Case& of : cases()) {
    SCOPED_TRACE(of.name());
    for (const bool forward : {true, false}) {
      auto [made, expected] = make(of, of.width, forward);
      const Matrix alone = blank(of.tokens, of.width);
      forward ? fused().forward(made, {}, {}, alone) : fused().backward(made, {}, alone);
      EXPECT_EQ(mismatch(device().download(alone), expected), "");
      const Table addend = small_integers(of.tokens, of.width, 3);
      if (forward) {
        fused().forward(made, {}, put(addend.block(0, 1, 0, of.width)), alone);
        Table biased = expected;
        for (int64_t row = 0; row < of.tokens; ++row) biased.add_at(row, 0, addend.block(0, 1, 0, of.width));
        EXPECT_EQ(mismatch(device().download(alone), biased), "");
      }
      const Matrix sum = put(addend);
      forward ? fused().forward(made, put(addend), {}, sum) : fused().backward(made, sum, sum);
      expected.add_at(0, 0, addend);
      EXPECT_EQ(mismatch(device().download(sum), expected), "");
    }
    device().release();
  }
}

TEST_P(FusedProducts, GateWithOrWithoutEitherResult) {
  for (const Case& of : cases()) {
    SCOPED_TRACE(of.name());
    const auto [made, gate_up] = make(of, 2 * of.width, true);
    const Matrix expected = blank(of.tokens, of.width);
    kernels().of<GluKernels>().glu(of.gating(), put(gate_up), expected);
    for (const auto& [first, second] : {std::pair(true, true), {true, false}, {false, true}}) {
      const Matrix both = first ? blank(of.tokens, 2 * of.width) : Matrix{};
      const Matrix gated = second ? blank(of.tokens, of.width) : Matrix{};
      fused().forward_and_gate(made, of.gating(), both, gated, room_for(of));
      EXPECT_EQ(first ? mismatch(device().download(both), gate_up) : "", "");
      EXPECT_EQ(second ? mismatch(device().download(gated), device().download(expected)) : "", "");
    }
    device().release();
  }
}

TEST_P(FusedProducts, TakeAGradientBackThroughTheGating) {
  for (const Case& of : cases()) {
    SCOPED_TRACE(of.name());
    const auto [made, of_gated] = make(of, of.width, false);
    const Table gate_up = random_table(of.tokens, 2 * of.width, kBf16, 4, 4);
    const std::array expected = {put(gate_up), blank(of.tokens, of.width)};
    kernels().of<GluKernels>().glu_backward(of.gating(), expected[0], put(of_gated), expected[0], expected[1]);
    for (const bool remakes : {false, true}) {
      const Matrix gradient = put(gate_up);
      const Matrix gated = remakes ? blank(of.tokens, of.width) : Matrix{};
      fused().backward_through_gating(made, of.gating(), gradient, gated, room_for(of));
      EXPECT_EQ(mismatch(device().download(gradient), device().download(expected[0]), rounded(kBf16, 2)), "");
      EXPECT_EQ(remakes ? mismatch(device().download(gated), device().download(expected[1])) : "", "");
    }
    device().release();
  }
}

}  // namespace
}  // namespace spillway::test
