#include <algorithm>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "runtime/ops/delta_pass.h"
#include "tests/runtime/kernels/delta_reference.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

using ops::DeltaPass;

// Logarithms of the heads' rates.
const std::vector<double> kMixedDecay = {-6, 2.5, -2, 0.5, -4, -1};

struct Problem {
  Problem(const DeltaNet& shape, DType type, const std::vector<int32_t>& lengths,
          const std::vector<double>& log_rates = kMixedDecay)
      : tokens(std::accumulate(lengths.begin(), lengths.end(), int64_t{0})),
        starts(lengths.size() + 1),
        in{random_table(tokens, shape.qkv_width(), type, 1, 2),
           random_table(tokens, shape.value_width(), type, 2, 3),
           random_table(tokens, shape.value_heads, type, 3, 4),
           random_table(tokens, shape.value_heads, type, 4, 2),
           random_table(shape.qkv_width(), shape.convolution_width, type, 5),
           Table(1, shape.value_heads),
           random_table(1, shape.value_heads, type, 6),
           random_table(1, shape.value_size, type, 7)},
        of_result(random_table(tokens, shape.value_width(), type, 8)) {
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    for (int head = 0; head < shape.value_heads; ++head) in.log_rates(0, head) = log_rates[head % log_rates.size()];
  }

  int64_t tokens;
  std::vector<int32_t> starts;
  DeltaTables in;
  Table of_result;
};

struct Outcome {
  Table result;
  DeltaTables gradients;

  // Those of the tokens come first.
  static constexpr size_t kOfTokens = 5;
  std::vector<std::pair<std::string, const Table*>> tables() const {
    const DeltaTables& g = gradients;
    return {{"result", &result},
            {"qkv", &g.qkv},
            {"z", &g.z},
            {"b", &g.b},
            {"a", &g.a},
            {"convolution", &g.convolution},
            {"A_log", &g.log_rates},
            {"dt_bias", &g.step_biases},
            {"norm", &g.norm_weight}};
  }
};

Outcome reference(const DeltaNet& shape, const Problem& problem) {
  const DeltaReference reference(shape, problem.starts, problem.in, problem.of_result);
  return {reference.result, reference.gradients};
}

void expect_near(const Outcome& actual, const Outcome& expected, double distance) {
  const auto tables = expected.tables();
  for (size_t i = 0; i < tables.size(); ++i) {
    EXPECT_LT(relative_distance(*actual.tables()[i].second, *tables[i].second), distance) << tables[i].first;
  }
}

// Of `actual`, from its token `first` on.
void expect_same_tokens(const Outcome& actual, const Outcome& expected, int64_t first = 0) {
  for (size_t i = 0; i < Outcome::kOfTokens; ++i) {
    const auto [name, table] = expected.tables()[i];
    EXPECT_EQ(mismatch(actual.tables()[i].second->block(first, table->rows, 0, table->cols), *table), "") << name;
  }
}

class DeltaTest : public BackendTest {
 protected:
  Outcome run(const DeltaPass& pass, const Problem& problem, View view = View::kStrided) {
    const DeltaTables& in = problem.in;
    const int heads = pass.shape.value_heads;
    Table gates(problem.tokens, 2 * int64_t{heads});
    gates.add_at(0, 0, in.b);
    gates.add_at(0, heads, in.a);
    const auto of_tokens = [&](const Table& table) { return device().upload(table, pass.type, view); };
    const auto weight = [&](const Table& table) { return device().upload(table, pass.type); };
    const auto like = [&](const Table& table) { return device().blank(pass.type, table.rows, table.cols, view); };
    const auto sink = [&](const Table& table) {
      return GradientSink{device().blank(DType::kFp32, table.rows, table.cols)};
    };
    const auto workspace = [&](bool backward) {
      const Matrix room = device().blank(DType::kBf16, 1, pass.workspace_bytes(problem.tokens, backward) / 2);
      return std::span(room.data, room.bytes());
    };
    const ops::DeltaOperands operands{
        problem.starts,   of_tokens(in.qkv),
        of_tokens(gates), {weight(in.convolution), weight(in.log_rates), weight(in.step_biases)},
        like(in.z),       device().blank(DType::kFp32, problem.tokens, pass.state_columns())};
    const GatedNorm norm{operands.out, of_tokens(in.z), weight(in.norm_weight), pass.shape.norm_epsilon};
    const Matrix result = like(in.z);
    const ops::DeltaGradients g{
        of_tokens(problem.of_result), like(in.qkv),       like(in.z),           like(gates),
        sink(in.convolution),         sink(in.log_rates), sink(in.step_biases), sink(in.norm_weight)};
    DeltaKernels& delta = pass.kernels_in(kernels());
    pass.forward(delta, operands, workspace(false));
    delta.gated_norm(norm, result);
    pass.backward(kernels(), delta, operands, norm, g, workspace(true));

    const auto get = [&](const Matrix& matrix) { return device().download(matrix); };
    gates = get(g.of_gates);
    Outcome outcome{
        get(result),
        {get(g.of_qkv), get(g.of_z), gates.block(0, gates.rows, 0, heads), gates.block(0, gates.rows, heads, heads),
         get(g.convolution.values), get(g.log_rates.values), get(g.step_biases.values), get(g.norm_weight.values)}};
    device().release();
    return outcome;
  }

  // The row in the middle has the same bits alone, and so have all rows when they are cut into parts.
  void expect_rows_independent(DeltaPass pass) {
    constexpr int kFirst = 75, kLength = 258;
    const Problem packed(pass.shape, pass.type, {5, 70, kLength, 1, 129});
    const Outcome whole = run(pass, packed);
    Problem alone(pass.shape, pass.type, {kLength});
    for (const auto table : {&DeltaTables::qkv, &DeltaTables::z, &DeltaTables::b, &DeltaTables::a}) {
      alone.in.*table = (packed.in.*table).block(kFirst, kLength, 0, (packed.in.*table).cols);
    }
    alone.of_result = packed.of_result.block(kFirst, kLength, 0, packed.of_result.cols);
    expect_same_tokens(whole, run(pass, alone), kFirst);
    pass.tokens_a_piece = 128;
    const Outcome in_parts = run(pass, packed);
    expect_same_tokens(in_parts, whole);
    expect_near(in_parts, whole, 1e-4);
  }
};

class PlainDelta : public DeltaTest {};
ON_EACH_BACKEND(PlainDelta);

TEST_P(PlainDelta, AgreesWithTheReference) {
  for (const DeltaNet& shape : {DeltaNet{2, 6, 12, 5, 4, 1e-6F}, {3, 3, 8, 16, 1, 1e-2F}, {1, 2, 9, 7, 7, 1e-6F}}) {
    for (const DType type : kTypes) {
      SCOPED_TRACE(fmt::format("{}, keys of {}", name_of(type), shape.key_size));
      const Problem problem(shape, type, {1, 131, 2, 64, 3, 65});
      // An output that is nearly zero magnifies the rounding of its query and key, since it is normed.
      expect_near(run({shape, type}, problem, View::kUnaligned), reference(shape, problem),
                  type == DType::kFp32 ? 1e-4 : 32 * roundoff(type));
    }
  }
}

TEST_P(PlainDelta, TakesMoreRowsThanAPieceHolds) {
  constexpr DeltaNet kShape{1, 2, 4, 4, 4, 1e-2F};
  std::vector<int32_t> lengths(3 * kMostDeltaRows, 1);
  lengths[kMostDeltaRows - 1] = lengths[kMostDeltaRows] = 70;
  const Problem problem(kShape, DType::kFp32, lengths);
  expect_near(run({kShape, DType::kFp32}, problem), reference(kShape, problem), 1e-5);
}

TEST_P(PlainDelta, KeepsTheTinyGradientsOfHeadsThatForgetAtOnce) {
  constexpr DeltaNet kShape{1, 2, 8, 8, 4, 1e-2F};
  const Problem problem(kShape, DType::kFp32, {150}, {5});
  expect_near(run({kShape, DType::kFp32}, problem), reference(kShape, problem), 1e-4);
}

TEST_P(PlainDelta, GivesARowTheSameBitsWhereverItLies) {
  expect_rows_independent({{2, 4, 8, 6, 4, 1e-6F}, DType::kFp32});
}

class ChunkedDelta : public DeltaTest {
 protected:
  // Beside the plain kernels in fp32, which the reference has vouched for.
  void expect_like_plain(const DeltaNet& shape, DType type, const Problem& problem) {
    expect_near(run({shape, type, true}, problem), run({shape, DType::kFp32}, problem), 8 * roundoff(type));
  }
};
ON_BACKENDS(ChunkedDelta, "cuda");

TEST_P(ChunkedDelta, AgreesWithTheReference) {
  constexpr DeltaNet kShape{1, 2, 128, 128, 4, 1e-6F};
  const Problem problem(kShape, DType::kBf16, {67, 3}, {-4, -1});
  expect_near(run({kShape, DType::kBf16, true}, problem), reference(kShape, problem), 8 * roundoff(DType::kBf16));
}

TEST_P(ChunkedDelta, TakesAnyGroupOfHeadsAndAnyRows) {
  for (const auto& [group, type] : {std::pair(1, DType::kBf16), {2, DType::kFp16}, {3, DType::kBf16}}) {
    SCOPED_TRACE(fmt::format("{}, groups of {}", name_of(type), group));
    const DeltaNet shape{2, 2 * group, 128, 128, 4, 1e-6F};
    expect_like_plain(shape, type, Problem(shape, type, {1, 200, 2, 64, 63, 65, 130}));
  }
}

TEST_P(ChunkedDelta, TakesMoreRowsThanAPieceHolds) {
  constexpr DeltaNet kShape{1, 4, 128, 128, 4, 1e-4F};
  std::vector<int32_t> lengths(kMostDeltaRows + 9, 1);
  lengths[kMostDeltaRows - 1] = lengths[kMostDeltaRows] = 70;
  expect_like_plain(kShape, DType::kBf16, Problem(kShape, DType::kBf16, lengths, {-2}));
}

TEST_P(ChunkedDelta, CarriesARowThatIsLongerThanAPiece) {
  constexpr DeltaNet kShape{1, 2, 128, 128, 4, 1e-6F};
  expect_like_plain(kShape, DType::kBf16, Problem(kShape, DType::kBf16, {3, kMostDeltaTokens + 130}, {-9, -5}));
}

TEST_P(ChunkedDelta, KeepsTheTinyGradientsOfHeadsThatForgetAtOnce) {
  constexpr DeltaNet kShape{1, 4, 128, 128, 4, 1e-4F};
  expect_like_plain(kShape, DType::kBf16, Problem(kShape, DType::kBf16, {300}, {4, 3, 9, 3.5}));
}

// A long run of one token makes the triangular system as hard as it can be.
TEST_P(ChunkedDelta, SolvesForKeysThatAreNearlyEqual) {
  constexpr DeltaNet kShape{1, 2, 128, 128, 4, 1e-6F};
  Problem problem(kShape, DType::kBf16, {200}, {-9, -5});
  for (int64_t token = 1; token < problem.tokens; ++token) {
    for (int i = 0; i < 112; ++i) problem.in.qkv(token, 128 + i) = problem.in.qkv(0, 128 + i);
  }
  expect_like_plain(kShape, DType::kBf16, problem);
}

TEST_P(ChunkedDelta, GivesARowTheSameBitsWhereverItLies) {
  expect_rows_independent({{1, 2, 128, 128, 4, 1e-6F}, DType::kBf16, true});
}

}  // namespace
}  // namespace spillway::test
