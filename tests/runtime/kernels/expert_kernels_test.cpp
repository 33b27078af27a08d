// What every backend's routing and slot kernels must compute.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/kernels/grouped_products.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/slots.h"
#include "runtime/ops/expert_path.h"
#include "runtime/ops/thin_experts.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

struct Case {
  std::vector<int32_t> starts;
  int experts;
  int top_k;
  bool normalise;

  int64_t tokens() const { return starts.back(); }
  int64_t slots() const { return tokens() * top_k; }
};

std::vector<Case> cases() {
  return {{{0, 1}, 1, 1, true},
          {{0, 3, 4, 21}, 5, 2, false},
          {{0, 290, 291, 301}, 128, 8, true},
          {{0, 70}, 256, 8, true},
          {{0, 9}, kMostExperts, kMostExpertsAToken, false}};
}

// In double precision, with a plain sort.
struct Reference {
  Reference(const Case& of, const Table& logits) : probabilities(logits), weights(of.tokens(), of.top_k) {
    for (int64_t token = 0; token < logits.rows; ++token) {
      double sum = 0;
      for (int i = 0; i < of.experts; ++i) sum += std::exp(logits(token, i));
      for (int i = 0; i < of.experts; ++i) probabilities(token, i) = std::exp(logits(token, i)) / sum;
      std::vector<int32_t> order(of.experts);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits(token, a) > logits(token, b); });
      order.resize(of.top_k);
      double chosen = 0;
      for (const int32_t expert : order) chosen += probabilities(token, expert);
      for (int i = 0; i < of.top_k; ++i)
        weights(token, i) = probabilities(token, order[i]) / (of.normalise ? chosen : 1);
      experts.insert(experts.end(), order.begin(), order.end());
    }
  }

  Table probabilities;
  Table weights;
  std::vector<int32_t> experts;
};

// For each token, the gradient of its balance loss by its probabilities.
Table loads_of(const Case& of, const std::vector<int32_t>& experts) {
  Table loads(of.tokens(), of.experts);
  for (size_t row = 0; row + 1 < of.starts.size(); ++row) {
    const int first = of.starts[row];
    const int end = of.starts[row + 1];
    Table load(1, of.experts);
    for (int slot = first * of.top_k; slot < end * of.top_k; ++slot)
      load(0, experts[slot]) += 1.0 * of.experts / (end - first);
    for (int token = first; token < end; ++token) loads.add_at(token, 0, load);
  }
  return loads;
}

class ExpertKernels : public BackendTest {
 protected:
  Routing route(const Case& of, const Table& logits, DType type) {
    const Routing routing{device().upload(logits, type), of.top_k, of.normalise,
                          device().blank(DType::kFp32, 1, of.slots()).row<float>(0),
                          device().upload(std::vector<int32_t>(of.slots(), -1))};
    kernels().of<RoutingKernels>().route(routing);
    return routing;
  }
};
ON_EACH_BACKEND(ExpertKernels);

TEST_P(ExpertKernels, RouteTakesTheLikeliestAndTheLowerOfEqualOnes) {
  for (const DType type : kTypes) {
    for (const Case& of : cases()) {
      const Table logits = random_table(of.tokens(), of.experts, type, 1, 3);
      const Reference expected(of, logits);
      const Routing routing = route(of, logits, type);
      EXPECT_EQ(device().download(routing.experts, of.slots()), expected.experts);
      Table weights(device().download(routing.weights, of.slots()));
      weights.rows = of.tokens();
      weights.cols = of.top_k;
      EXPECT_EQ(mismatch(weights, expected.weights, {1e-5}), "");
    }
  }
}

TEST_P(ExpertKernels, LogitsThatAreNotFiniteStillChooseDifferentExperts) {
  const Case of{{0, 3}, 4, 4, true};
  Table logits(3, 4, NAN);
  for (int i = 0; i < 4; ++i) logits(1, i) = -INFINITY;
  logits(2, 1) = INFINITY;
  const std::vector<int32_t> experts = device().download(route(of, logits, DType::kFp32).experts, 12);
  for (auto first = experts.begin(); first != experts.end(); first += 4) {
    EXPECT_TRUE(std::is_permutation(first, first + 4, std::array{0, 1, 2, 3}.begin()));
  }
}

TEST_P(ExpertKernels, SlotsAreSortedStablyAndCounted) {
  for (const int slots : {1, 33, 1024, 70001}) {
    std::vector<int32_t> experts(slots);
    std::vector<int32_t> counts(37);
    for (int i = 0; i < slots; ++i) ++counts[experts[i] = static_cast<int32_t>(RandomKey{1}.bits(i) % 18 * 2)];
    std::vector<int32_t> order(slots);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return experts[a] < experts[b]; });
    std::vector<int32_t> expected(slots);
    for (int place = 0; place < slots; ++place) expected[order[place]] = place;

    int32_t* places = device().upload(std::vector<int32_t>(slots, -1));
    int32_t* sources = device().upload(std::vector<int32_t>(slots, -1));
    const std::span counted(device().upload(std::vector<int32_t>(counts.size(), -1)), counts.size());
    kernels().of<RoutingKernels>().sort_slots(device().upload(experts), slots, places, sources, counted);
    EXPECT_EQ(device().download(sources, slots), order);
    EXPECT_TRUE(std::ranges::equal(kernels().of<RoutingKernels>().read_counts(counted), counts));
    EXPECT_EQ(device().download(places, slots), expected);
  }
}

TEST_P(ExpertKernels, BalanceLossesAndTheGradientOfTheLogits) {
  constexpr float kBalanceScale = 0.25F;
  for (const DType type : kTypes) {
    for (const Case& of : cases()) {
      const Table logits = random_table(of.tokens(), of.experts, type, 1, 3);
      const Table of_weights = random_table(of.tokens(), of.top_k, DType::kFp32, 2);
      const Reference routed(of, logits);
      const Table& p = routed.probabilities;
      Table of_p = loads_of(of, routed.experts);
      Table losses(of.tokens(), 1);
      Table expected(of.tokens(), of.experts);
      for (int64_t token = 0; token < of.tokens(); ++token) {
        for (int i = 0; i < of.experts; ++i) losses(token, 0) += p(token, i) * of_p(token, i);
        for (int i = 0; i < of.experts; ++i) of_p(token, i) *= kBalanceScale;
        const int32_t* chosen = &routed.experts[token * of.top_k];
        const double sum = p(token, chosen[0]) / routed.weights(token, 0);
        double along = 0;
        for (int i = 0; of.normalise && i < of.top_k; ++i) along += routed.weights(token, i) * of_weights(token, i);
        for (int i = 0; i < of.top_k; ++i) of_p(token, chosen[i]) += (of_weights(token, i) - along) / sum;
        double mean = 0;
        for (int i = 0; i < of.experts; ++i) mean += p(token, i) * of_p(token, i);
        for (int i = 0; i < of.experts; ++i) expected(token, i) = p(token, i) * (of_p(token, i) - mean);
      }

      const Routing routing = route(of, logits, type);
      const RowStarts rows{device().upload(of.starts), std::ssize(of.starts) - 1, of.tokens()};
      const Matrix out = device().blank(DType::kFp32, of.tokens(), 1);
      kernels().of<RoutingKernels>().balance_losses(routing, rows, out.row<float>(0));
      EXPECT_EQ(mismatch(device().download(out), losses, {1e-5}), "");
      const Matrix gradient = device().blank(type, of.tokens(), of.experts);
      kernels().of<RoutingKernels>().route_backward(
          routing, rows, device().upload(of_weights, DType::kFp32).row<float>(0), kBalanceScale, gradient);
      EXPECT_EQ(mismatch(device().download(gradient), expected, {roundoff(type), 1e-5, 1e-7}), "");
    }
  }
}

TEST_P(ExpertKernels, DispatchCombineAndItsGradients) {
  const std::vector<int32_t> places = {7, 0, 3, 1, 8, 2, 6, 5, 4};
  for_each_view([&](DType type, View view) {
    for (const int64_t width : {1, 37, 576}) {
      const Table x = random_table(3, width, type, 1);
      const Table y = random_table(9, width, type, 2);
      const Table weights = random_table(1, 9, DType::kFp32, 3);
      Table dispatched(9, width), sum(3, width), combined = x, of_y(9, width), of_weights(1, 9);
      for (int slot = 0; slot < 9; ++slot) {
        const Table token = x.block(slot / 3, 1, 0, width);
        const Table row = y.block(places[slot], 1, 0, width);
        dispatched.add_at(places[slot], 0, token);
        sum.add_at(slot / 3, 0, row);
        combined.add_at(slot / 3, 0, row, weights(0, slot));
        of_y.add_at(places[slot], 0, token, weights(0, slot));
        of_weights(0, slot) = product(token, row.transposed())(0, 0);
      }

      const Slots plain{device().upload(places), 3};
      const Slots weighted{plain.places, 3, device().upload(weights, DType::kFp32).row<float>(0)};
      const Matrix tokens = device().upload(x, type, view);
      const Matrix copies = device().blank(type, 9, width, view);
      kernels().of<SlotKernels>().dispatch(tokens, plain, copies);
      EXPECT_EQ(mismatch(device().download(copies), dispatched), "");
      const Matrix sorted = device().upload(y, type, view);
      const Matrix out = device().blank(type, 3, width, view);
      kernels().of<SlotKernels>().combine(sorted, plain, {}, out);
      EXPECT_EQ(mismatch(device().download(out), sum, rounded(type)), "");
      kernels().of<SlotKernels>().combine(sorted, weighted, tokens, out);
      EXPECT_EQ(mismatch(device().download(out), combined, rounded(type)), "");
      const Matrix weight_gradients = device().blank(DType::kFp32, 1, 9);
      kernels().of<SlotKernels>().combine_backward(sorted, weighted, tokens, weight_gradients.row<float>(0));
      EXPECT_EQ(mismatch(device().download(sorted), of_y, rounded(type)), "");
      EXPECT_EQ(mismatch(device().download(weight_gradients), of_weights, rounded(DType::kFp32)), "");
    }
  });
}

class GroupedKernels : public BackendTest {
 protected:
  using Result = ExpertProducts::Result;

  // The run leaves out the first expert and the last, whose rows must stay as they were.
  void check(GroupedProducts& kernel, DType working, const std::vector<int32_t>& counts, int64_t rows, int64_t cols,
             View view) {
    const int64_t slots = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    const int64_t experts = std::ssize(counts) - 2;
    const Table inputs = random_table(slots, cols, working, 1);
    const Table outputs = random_table(slots, rows, working, 2);
    const Table weights = random_table(experts * rows, cols, working, 3);
    Table new_inputs = inputs, new_outputs = outputs, gradient(weights.rows, cols);
    for (int64_t expert = 0, first = counts[0]; expert < experts; first += counts[++expert]) {
      const Table x = inputs.block(first, counts[expert + 1], 0, cols);
      const Table y = outputs.block(first, counts[expert + 1], 0, rows);
      const Table weight = weights.block(expert * rows, rows, 0, cols);
      new_outputs.add_at(first, 0, y, -1);
      new_outputs.add_at(first, 0, product(x, weight.transposed()));
      new_inputs.add_at(first, 0, x, -1);
      new_inputs.add_at(first, 0, product(y, weight));
      gradient.add_at(expert * rows, 0, product(y.transposed(), x));
    }
    Table sum = weights;
    sum.add_at(0, 0, gradient);

    const auto expect = [&](Result result, DType type, bool accumulate, Matrix ExpertProducts::*written,
                            const Table& expected) {
      const bool fresh = result == Result::kWeightGradient && !accumulate;
      const ExpertProducts products{result,
                                    device().upload(inputs, working, view),
                                    device().upload(outputs, working, view),
                                    fresh ? device().blank(type, weights.rows, cols) : device().upload(weights, type),
                                    device().upload(counts),
                                    1,
                                    accumulate};
      const int64_t padding = ops::padding_workspace(experts, rows, cols, slots, type);
      const Matrix room = device().blank(DType::kBf16, 1, padding / 2 + 1);
      ops::multiply_padded(kernels(), kernel, products, Workspace({room.data, static_cast<size_t>(padding)}));
      EXPECT_EQ(mismatch(device().download(products.*written), expected, rounded(type)), "")
          << "result " << static_cast<int>(result) << " in " << name_of(type) << ", " << rows << " x " << cols;
      device().release();
    };
    expect(Result::kOutputs, working, false, &ExpertProducts::outputs, new_outputs);
    expect(Result::kInputGradient, working, false, &ExpertProducts::inputs, new_inputs);
    expect(Result::kWeightGradient, working, false, &ExpertProducts::weights, gradient);
    expect(Result::kWeightGradient, DType::kFp32, false, &ExpertProducts::weights, gradient);
    expect(Result::kWeightGradient, DType::kFp32, true, &ExpertProducts::weights, sum);
  }

  void check_uneven_and_empty_experts(GroupedProducts& kernel, DType working) {
    check(kernel, working, {3, 0, 1, 300, 0, 65, 0, 2}, 264, 328, View::kStrided);
    check(kernel, working, {1, 0, 0, 1}, 16, 8, View::kCompact);
    for (const int64_t rank : {4, 12, 64}) {
      check(kernel, working, {3, 0, 1, 300, 0, 65, 0, 2}, rank, 328, View::kCompact);
      check(kernel, working, {3, 0, 1, 300, 0, 65, 0, 2}, 264, rank, View::kCompact);
    }
    std::vector<int32_t> many(kMostExperts);
    for (size_t i = 0; i < many.size(); ++i) many[i] = static_cast<int32_t>(i * i % 7);
    check(kernel, working, many, 8, 24, View::kCompact);
  }
};
ON_BACKENDS(GroupedKernels, "cuda");

TEST_P(GroupedKernels, HoppersGivesEveryResult) {
  if (ops::choose_experts(gpu_abilities(), DType::kBf16, 8, 8).path != ops::ExpertPath::kHopper) {
    GTEST_SKIP() << "this needs a Hopper GPU and CUTLASS";
  }
  check_uneven_and_empty_experts(kernels().of<HopperGroupedProducts>(), DType::kBf16);
}

TEST_P(GroupedKernels, ThePortableOneGivesEveryResult) {
  for (const DType type : {DType::kBf16, DType::kFp16})
    check_uneven_and_empty_experts(kernels().of<PortableGroupedProducts>(), type);
}

}  // namespace
}  // namespace spillway::test
