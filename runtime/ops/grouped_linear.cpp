#include <algorithm>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/grouped_products.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/expert_path.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/fp8_products.h"
#include "runtime/ops/stored_weights.h"
#include "runtime/ops/thin_experts.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

struct Groups {
  int64_t experts = 0;
  int64_t rows = 0;  // Of one expert's matrix.
  int64_t cols = 0;
  int slots_a_token = 0;

  bool on_gpu = false;
  ExpertChoice choice;
  std::string why_not_fp8;  // If that was asked for.

  bool together(int64_t first_row, int64_t row_count) const {
    return choice.path != ExpertPath::kApart && first_row % rows == 0 && row_count % rows == 0;
  }
  int expert_at(int64_t row) const { return static_cast<int>(row / rows); }

  int64_t padding_bytes(const Extent& extent, DType weight_type) const {
    if (choice.path == ExpertPath::kApart) return 0;
    return padding_workspace(experts, rows, cols, extent.tokens * slots_a_token, weight_type);
  }

  void multiply(Kernels& kernels, const ExpertProducts& products, Workspace padding) const {
    if (choice.path == ExpertPath::kHopper)
      return multiply_padded(kernels, kernels.of<HopperGroupedProducts>(), products, padding);
    multiply_padded(kernels, kernels.of<PortableGroupedProducts>(), products, padding);
  }
};

// What lies within one expert and one weight. Only frozen tensors make that less than the expert's whole matrix.
struct Piece {
  int64_t first_slot = 0;
  int64_t slots = 0;
  int64_t column = 0;  // Of the expert's output.
  int64_t row = 0;     // Of the weight.
  int64_t rows = 0;
};

// Calls body(piece) in ascending order, for a weight that starts at `first_row` of all experts' matrices.
template <class Body>
void for_each_piece(const Groups& groups, std::span<const int32_t> counts, int64_t first_row, int64_t rows,
                    const Body& body) {
  int64_t expert = first_row / groups.rows;
  int64_t first_slot = std::accumulate(counts.begin(), counts.begin() + expert, int64_t{0});
  for (int64_t row = 0; row < rows; first_slot += counts[expert++]) {
    const int64_t column = (first_row + row) % groups.rows;
    const Piece piece{first_slot, counts[expert], column, row, std::min(groups.rows - column, rows - row)};
    body(piece);
    row += piece.rows;
  }
}

std::span<const int32_t> counts_of(const Launch& launch) {
  return launch.kernels.of<RoutingKernels>().read_counts(
      {launch.data<int32_t>(1), static_cast<size_t>(launch[1].cols)});
}

// Routing does not change the work in all. Its sums are short, so it hides less of its traffic than a dense layer.
constexpr double kExposedTraffic = 0.25;

Cost product_cost(const TaskShape& task, const Groups& groups, int64_t weight_rows) {
  const double rows_a_slot = static_cast<double>(weight_rows) / static_cast<double>(groups.experts);
  const auto slots = static_cast<double>(task.extent.tokens * groups.slots_a_token);
  const double flops = 2 * slots * rows_a_slot * static_cast<double>(groups.cols);
  return {.product_flops = flops,
          .bytes = kExposedTraffic * static_cast<double>(task.operand_bytes) + groups.choice.bytes_a_flop * flops};
}

double launches_of(const Groups& groups, int64_t weight_rows) {
  return groups.on_gpu ? launches_apart(ceil_div(weight_rows, groups.rows)) : 0;
}

// out_gradient, counts, x -> one weight's gradient
class GroupedWeightGradient final : public Op {
 public:
  GroupedWeightGradient(Groups groups, int64_t first_row, int64_t rows, DType type)
      : groups_(std::move(groups)), first_row_(first_row), rows_(rows), type_(type) {}
  std::string_view name() const override { return "experts' weight gradient"; }

  Cost cost(const TaskShape& task) const override {
    Cost cost = product_cost(task, groups_, rows_);
    if (task.accumulates) cost.bytes += product_into_bytes(type_, rows_, groups_.cols);
    if (!runs_together(task.accumulates, task.extent)) cost.more_launches = launches_of(groups_, rows_);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    const bool has_term = task.accumulates && type_ != DType::kFp32;
    return (has_term ? Workspace::bytes_for(type_, rows_a_term(task.extent), groups_.cols) : 0) +
           groups_.padding_bytes(task.extent, type_);
  }

  void run(const Launch& launch) const override {
    const Matrix out_gradient = slot_room(launch, 0, groups_.slots_a_token);
    const Matrix x = slot_room(launch, 2, groups_.slots_a_token);
    const GradientSink sink = launch.sink(3);
    if (runs_together(sink.accumulate, launch.batch.extent)) return run_together(launch, out_gradient, x, sink);
    for_each_piece(groups_, counts_of(launch), first_row_, rows_, [&](const Piece& piece) {
      const Matrix sum = sink.values.row_range(piece.row, piece.rows);
      if (piece.slots > 0) {
        product_into(launch.kernels,
                     out_gradient.row_range(piece.first_slot, piece.slots).columns(piece.column, piece.rows),
                     x.row_range(piece.first_slot, piece.slots), {sum, sink.accumulate, sink.key.with(piece.row)},
                     Workspace(launch.workspace));
      } else if (!sink.accumulate) {
        launch.kernels.of<BasicKernels>().fill(sum.data, sum.bytes(), 0);
      }
    });
  }

 private:
  // A 16-bit sum passes through the workspace, some whole experts at a time. A micro-batch of one sequence is what the
  // tightest budgets take, so it gets room for one.
  int64_t rows_a_term(const Extent& extent) const {
    if (extent.tokens < 2 * extent.longest_row) return groups_.rows;
    constexpr int64_t kMostElements = int64_t{1} << 24;
    return groups_.rows * std::max<int64_t>(1, std::min(rows_, kMostElements / groups_.cols) / groups_.rows);
  }

  bool runs_together(bool accumulates, const Extent& extent) const {
    return groups_.together(first_row_, rows_) &&
           (!accumulates || type_ == DType::kFp32 || rows_a_term(extent) > groups_.rows);
  }

  void run_together(const Launch& launch, Matrix out_gradient, Matrix x, const GradientSink& sink) const {
    Workspace workspace(launch.workspace);
    const auto multiply = [&](int64_t row, Matrix into, bool accumulate) {
      groups_.multiply(launch.kernels,
                       {ExpertProducts::Result::kWeightGradient, x, out_gradient, into, launch.data<int32_t>(1),
                        groups_.expert_at(first_row_ + row), accumulate},
                       workspace);
    };
    if (!sink.accumulate || type_ == DType::kFp32) return multiply(0, sink.values, sink.accumulate);
    const Matrix scratch = workspace.take(type_, rows_a_term(launch.batch.extent), groups_.cols);
    for (int64_t row = 0; row < rows_; row += scratch.rows) {
      const Matrix term = scratch.row_range(0, std::min(scratch.rows, rows_ - row));
      multiply(row, term, false);
      launch.kernels.of<SumKernels>().accumulate(term, sink.values.row_range(row, term.rows), sink.key,
                                                 row * groups_.cols);
    }
  }

  Groups groups_;
  int64_t first_row_, rows_;
  DType type_;
};

// x, counts, weights... -> out. Or, backward: out_gradient, counts, weights... -> x_gradient.
class GroupedProduct final : public Op {
 public:
  GroupedProduct(Groups groups, StoredWeights weights, int64_t rows_apart, bool backward)
      : groups_(std::move(groups)), weights_(std::move(weights)), rows_apart_(rows_apart), backward_(backward) {}
  std::string_view name() const override { return backward_ ? "experts' input gradient" : "experts' linear"; }
  Cost cost(const TaskShape& task) const override {
    Cost cost = product_cost(task, groups_, groups_.experts * groups_.rows);
    if (rows_apart_ > 0) cost.more_launches = launches_of(groups_, rows_apart_);
    weights_.add_decoding(cost, task.extent, kExposedTraffic);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return groups_.padding_bytes(task.extent, DType::kBf16) + weights_.workspace_bytes(task.extent);
  }

  std::string slow_path() const override {
    if (!groups_.why_not_fp8.empty()) return groups_.why_not_fp8;
    const bool by_freezing = groups_.choice.path != ExpertPath::kApart && rows_apart_ > 0;
    return by_freezing ? "experts take a product each, since only part of an expert is frozen"
                       : groups_.choice.why_slow;
  }

  void run(const Launch& launch) const override {
    const Matrix in = slot_room(launch, 0, groups_.slots_a_token);
    const size_t last = launch.arguments.size() - 1;
    const Matrix out = slot_room(launch, last, groups_.slots_a_token);
    std::span<const int32_t> counts;  // Reading them stalls the stream, so it waits until they are needed.
    const auto padding = static_cast<size_t>(groups_.padding_bytes(launch.batch.extent, DType::kBf16));
    const Workspace decoded(launch.workspace.subspan(padding));
    weights_.for_each_piece(launch, kFirstWeight, decoded, [&](const StoredWeights::Piece& piece) {
      const Matrix weights = piece.matrix;
      const int64_t first_row = piece.first_row;
      const ExpertProducts products{
          backward_ ? ExpertProducts::Result::kInputGradient : ExpertProducts::Result::kOutputs,
          backward_ ? out : in,
          backward_ ? in : out,
          weights,
          launch.data<int32_t>(1),
          groups_.expert_at(first_row)};
      if (groups_.together(first_row, weights.rows))
        return groups_.multiply(launch.kernels, products, Workspace(launch.workspace.first(padding)));
      if (counts.empty()) counts = counts_of(launch);
      run_apart(launch.kernels, products, counts, first_row);
    });
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId x = node.inputs[0];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    int64_t first_row = 0;
    for (size_t i = kFirstWeight; i < node.inputs.size(); ++i) {
      const int64_t rows = backward.graph().parameter_of(node.inputs[i]).rows;
      if (backward.wants(node.inputs[i])) {
        backward.add_node(
            {std::make_shared<GroupedWeightGradient>(groups_, first_row, rows, backward.graph().gradient_type()),
             {out_gradient, node.inputs[1], x},
             {backward.gradient_like(node.inputs[i])}});
      }
      first_row += rows;
    }
    if (!backward.wants(x)) return;
    Node gradient{std::make_shared<GroupedProduct>(groups_, weights_, rows_apart_, true),
                  node.inputs,
                  {backward.gradient_like(x)}};
    gradient.inputs[0] = out_gradient;
    backward.add_node(gradient);
    backward.give(x, gradient.outputs[0]);
  }

 private:
  void run_apart(Kernels& kernels, const ExpertProducts& all, std::span<const int32_t> counts,
                 int64_t first_row) const {
    const int64_t all_slots = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    for_each_piece(groups_, counts, first_row, all.weights.rows, [&](const Piece& piece) {
      if (piece.slots == 0) return;
      const int64_t slots = padded_slots(piece.slots, all_slots - piece.first_slot);
      const Matrix inputs = all.inputs.row_range(piece.first_slot, slots);
      const Matrix outputs = all.outputs.row_range(piece.first_slot, slots).columns(piece.column, piece.rows);
      const Matrix weight = all.weights.row_range(piece.row, piece.rows);
      if (backward_) {
        kernels.of<ProductKernels>().multiply(
            {.a = outputs, .b = weight, .out = inputs, .addend = piece.column == 0 ? Matrix{} : inputs});
      } else {
        kernels.of<ProductKernels>().multiply({.a = inputs, .b = weight, .out = outputs, .transpose_b = true});
      }
    });
  }

  static constexpr size_t kFirstWeight = 2;
  Groups groups_;
  StoredWeights weights_;
  int64_t rows_apart_;  // Of the weights that the grouped kernel does not take.
  bool backward_;
};

Groups groups_of(const Graph& graph, const GroupedLinear& linear) {
  Groups groups{graph.value(linear.counts).cols, 0, graph.value(linear.weights.at(0)).cols, linear.slots_a_token};
  int64_t rows = 0;
  for (const ValueId weight : linear.weights) rows += graph.parameter_of(weight).rows;
  if (rows % groups.experts != 0) fail("the {} rows of {} do not make {} experts", rows, linear.name, groups.experts);
  groups.rows = rows / groups.experts;
  groups.on_gpu = graph.device().is_gpu();
  groups.choice = choose_experts(graph.device(), graph.type(), groups.rows, groups.cols);
  return groups;
}

std::shared_ptr<const Op> product_op(const Graph& graph, const GroupedLinear& linear, const Groups& groups,
                                     bool backward) {
  int64_t rows_apart = 0;
  for (int64_t first_row = 0; const ValueId weight : linear.weights) {
    const int64_t count = graph.parameter_of(weight).rows;
    if (!groups.together(first_row, count)) rows_apart += count;
    first_row += count;
  }
  const StoredWeights weights(graph, linear.weights, groups.rows, groups.slots_a_token);
  return std::make_shared<GroupedProduct>(groups, weights, rows_apart, backward);
}

}  // namespace

std::shared_ptr<const Op> grouped_linear_op(const Graph& graph, const GroupedLinear& linear, bool backward) {
  return product_op(graph, linear, groups_of(graph, linear), backward);
}

ValueId grouped_linear(Graph& graph, ValueId slots, const GroupedLinear& linear) {
  const int64_t cols = graph.value(slots).cols / linear.slots_a_token;
  std::vector<ValueId> inputs = {slots, linear.counts};
  for (const ValueId weight : linear.weights) {
    if (graph.value(weight).cols != cols)
      fail("{} is {} wide, but its input is {}", graph.value(weight).name, graph.value(weight).cols, cols);
    inputs.push_back(weight);
  }
  Groups groups = groups_of(graph, linear);
  const Sharding sharding = product_sharding(graph.value(slots).sharding, graph.value(linear.weights.at(0)).sharding);
  const ValueId out = graph.activation(linear.name, groups.rows * groups.slots_a_token, sharding);
  if (linear.allows_fp8 && graph.fp8_products()) {
    groups.why_not_fp8 = why_not_fp8(graph, linear, groups.rows);
    if (groups.why_not_fp8.empty()) return add_fp8_grouped_linear(graph, slots, linear, out);
  }
  graph.add_node({product_op(graph, linear, groups, false), inputs, {out}, Recompute::kMlp});
  return out;
}

}  // namespace spillway::ops
