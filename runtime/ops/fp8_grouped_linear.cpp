#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/kernels/basic.h"
#include "runtime/kernels/fp8_grouped_products.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/expert_path.h"
#include "runtime/ops/fp8_products.h"
#include "runtime/ops/fp8_values.h"
#include "runtime/ops/fp8_weights.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

using enum Fp8Format;
using enum ExpertProducts::Result;

// The same products with one launch each, from counts that the host has read.
void multiply_apart(Kernels& kernels, const Fp8ExpertProducts& all, std::span<const int32_t> counts) {
  const int64_t all_slots = std::reduce(counts.begin(), counts.end(), int64_t{0});
  int64_t first = 0;  // The expert's first slot, or its first column in a transpose.
  for (int expert = 0; expert < all.first_expert + all.experts; ++expert) {
    const int64_t slots = round_up(counts[expert], all.result == kWeightGradient ? kRunGrain : 1);
    const int64_t start = std::exchange(first, first + slots);
    const int64_t row = (expert - all.first_expert) * all.rows;
    if (row < 0) continue;
    if (all.result == kWeightGradient) {
      const Matrix sum = all.out.row_range(row, all.rows);
      if (slots == 0 && !all.accumulate) kernels.of<BasicKernels>().fill(sum.data, sum.bytes(), 0);
      if (slots == 0) continue;
      kernels.of<ProductKernels>().multiply_fp8({.a = all.a.columns(start, slots),
                                                 .b = all.b.columns(start, slots),
                                                 .out = sum,
                                                 .addend = all.accumulate ? sum : Matrix{},
                                                 .long_sums = true});
    } else if (slots > 0) {
      const int64_t taken = padded_slots(slots, all_slots - start);
      kernels.of<ProductKernels>().multiply_fp8(
          {.a = all.a.row_range(start, taken),
           .b = all.result == kOutputs ? all.b.row_range(row, all.rows) : all.b.columns(row, all.rows),
           .out = all.out.row_range(start, taken)});
    }
  }
}

// The second argument of each such op is the counts.
struct Groups {
  Fp8Rows slots;
  int64_t rows = 0;  // Of one expert's matrix.
  int64_t cols = 0;
  bool on_gpu = false;
  ExpertChoice choice;

  bool together() const { return choice.path == ExpertPath::kHopper; }

  Cost cost(const TaskShape& task, int64_t weight_rows) const {
    const auto all_slots = static_cast<double>(task.extent.tokens * slots.slots_a_token);
    return {.product_flops = 2 * all_slots * static_cast<double>(weight_rows * cols) / slots.runs,
            .bytes = 0.5 * static_cast<double>(task.operand_bytes),
            .more_launches = together() || !on_gpu ? 0 : launches_apart(weight_rows / rows),
            .in_fp8 = true};
  }

  // Reading them stalls the stream, so the grouped kernel does without.
  std::span<const int32_t> read_counts(const Launch& launch) const {
    if (together()) return {};
    return launch.kernels.of<RoutingKernels>().read_counts({launch.data<int32_t>(1), static_cast<size_t>(slots.runs)});
  }

  void multiply(const Launch& launch, Fp8ExpertProducts products, int64_t first_row, int64_t weight_rows,
                std::span<const int32_t> counts) const {
    products.rows = rows;
    products.cols = cols;
    products.counts = launch.data<int32_t>(1);
    products.first_expert = static_cast<int>(first_row / rows);
    products.experts = static_cast<int>(weight_rows / rows);
    if (together()) return launch.kernels.of<Fp8GroupedProducts>().multiply_experts(products);
    multiply_apart(launch.kernels, products, counts);
  }
};

// out_gradient's transpose, counts, x's transpose -> one weight's gradient
class WeightGradient final : public Op {
 public:
  WeightGradient(Groups groups, int64_t first_row, int64_t rows, DType type)
      : groups_(std::move(groups)), first_row_(first_row), rows_(rows), type_(type) {}
  std::string_view name() const override { return "experts' fp8 weight gradient"; }

  Cost cost(const TaskShape& task) const override {
    Cost cost = groups_.cost(task, rows_);
    if (task.accumulates) cost.bytes += product_into_bytes(type_, rows_, groups_.cols);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return task.accumulates && type_ != DType::kFp32 ? Workspace::bytes_for(type_, rows_a_term(), groups_.cols) : 0;
  }

  void run(const Launch& launch) const override {
    const std::span<const int32_t> counts = groups_.read_counts(launch);
    const auto multiply = [&](int64_t row, Matrix into, bool accumulate) {
      groups_.multiply(launch,
                       {.result = kWeightGradient,
                        .a = groups_.slots.transposed(launch, 0, kE5m2),
                        .b = groups_.slots.transposed(launch, 2, kE4m3),
                        .out = into,
                        .accumulate = accumulate},
                       first_row_ + row, into.rows, counts);
    };
    const GradientSink sink = launch.sink(3);
    if (!sink.accumulate || type_ == DType::kFp32) return multiply(0, sink.values, sink.accumulate);
    const Matrix scratch = Workspace(launch.workspace).take(type_, rows_a_term(), groups_.cols);
    for (int64_t row = 0; row < rows_; row += scratch.rows) {
      const Matrix term = scratch.row_range(0, std::min(scratch.rows, rows_ - row));
      multiply(row, term, false);
      launch.kernels.of<SumKernels>().accumulate(term, sink.values.row_range(row, term.rows), sink.key,
                                                 row * groups_.cols);
    }
  }

 private:
  // A 16-bit sum passes through the workspace, some whole experts at a time.
  int64_t rows_a_term() const {
    constexpr int64_t kMostElements = int64_t{1} << 25;
    return groups_.rows * std::max<int64_t>(1, std::min(rows_, kMostElements / groups_.cols) / groups_.rows);
  }

  Groups groups_;
  int64_t first_row_, rows_;
  DType type_;
};

// The codes of x, counts, weights... -> out. Or, with transposed weights, from out's gradient to that of x.
class GroupedProduct final : public Op {
 public:
  GroupedProduct(Groups groups, Fp8Weights weights, ValueId x = kNoValue, ValueId x_transposed = kNoValue)
      : groups_(std::move(groups)), weights_(std::move(weights)), x_(x), x_transposed_(x_transposed) {}
  std::string_view name() const override {
    return weights_.transposes() ? "experts' fp8 input gradient" : "experts' fp8 linear";
  }

  Cost cost(const TaskShape& task) const override {
    Cost cost = groups_.cost(task, groups_.slots.runs * groups_.rows);
    weights_.add_casting(cost, task.extent);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override { return weights_.workspace_bytes(task.extent); }

  std::string slow_path() const override {
    if (groups_.choice.path != ExpertPath::kPortable) return groups_.choice.why_slow;
    return "experts take a product each, since this GPU has no grouped product in fp8";
  }

  void run(const Launch& launch) const override {
    const bool backward = weights_.transposes();
    const std::span<const int32_t> counts = groups_.read_counts(launch);
    weights_.for_each_piece(launch, kFirstWeight, [&](const Fp8Matrix& weights, int64_t first_row) {
      groups_.multiply(launch,
                       {.result = backward ? kInputGradient : kOutputs,
                        .a = groups_.slots.straight(launch, 0, backward ? kE5m2 : kE4m3),
                        .b = weights,
                        .out = by_slot(launch.arguments.back().matrix, groups_.slots.slots_a_token)},
                       first_row, backward ? weights.cols : weights.rows, counts);
    });
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    const auto codes = [&] { return cast_to_fp8(backward, out_gradient, groups_.slots); };
    int64_t first_row = 0;
    for (const ValueId weight : std::span(node.inputs).subspan(kFirstWeight)) {
      const int64_t rows = backward.graph().parameter_of(weight).rows;
      if (backward.wants(weight)) {
        backward.add_node({std::make_shared<WeightGradient>(groups_, first_row, rows, backward.graph().gradient_type()),
                           {codes().transposed, node.inputs[1], x_transposed_},
                           {backward.gradient_like(weight)}});
      }
      first_row += rows;
    }
    if (!backward.wants(x_)) return;
    Node gradient{
        std::make_shared<GroupedProduct>(groups_, weights_.other_way()), node.inputs, {backward.gradient_like(x_)}};
    gradient.inputs[0] = codes().straight;
    backward.add_node(gradient);
    backward.give(x_, gradient.outputs[0]);
  }

 private:
  static constexpr size_t kFirstWeight = 2;
  Groups groups_;
  Fp8Weights weights_;
  ValueId x_, x_transposed_;
};

}  // namespace

ValueId add_fp8_grouped_linear(Graph& graph, ValueId slots, const GroupedLinear& linear, ValueId out) {
  Groups groups{.slots = {linear.counts, static_cast<int>(graph.value(linear.counts).cols), linear.slots_a_token},
                .rows = graph.value(out).cols / linear.slots_a_token,
                .cols = graph.value(slots).cols / linear.slots_a_token,
                .on_gpu = graph.device().is_gpu()};
  groups.choice = choose_experts(graph.device(), graph.type(), groups.rows, groups.cols);
  const Fp8Values codes = cast_to_fp8(graph, slots, groups.slots);
  std::vector<ValueId> inputs = {codes.straight, linear.counts};
  inputs.insert(inputs.end(), linear.weights.begin(), linear.weights.end());
  const Fp8Weights weights(StoredWeights(graph, linear.weights, groups.rows, linear.slots_a_token), false);
  graph.add_node(
      {std::make_shared<GroupedProduct>(groups, weights, slots, codes.transposed), inputs, {out}, Recompute::kMlp});
  return out;
}

}  // namespace spillway::ops
