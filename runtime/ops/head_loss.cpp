#include <algorithm>

#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/embedding.h"
#include "runtime/kernels/loss.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/slots.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/ops.h"
#include "runtime/ops/token_rows.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

struct Head {
  int64_t vocabulary = 0;  // The most rows that a rank has.
  int64_t hidden = 0;
  DType type = DType::kFp32;
  DType gradient_type = DType::kFp32;
  int32_t first_id = 0;
  int ranks = 1;                  // That the vocabulary is split over.
  std::vector<TokenRun> changed;  // Those among this rank's rows, counted from its first.
  int64_t changed_rows = 0;       // Of all ranks.
  float cap = 0;
  bool input_gradient = false;
  bool weight_gradient = false;
  bool bias_gradient = false;
  bool changes_gradient = false;
};

enum HeadOperand : uint8_t {
  kX,
  kTable,
  kLabels,
  kBias,
  kTokenWeights,
  kChanges,
  kTargets,
  kLosses,
  kOfX,
  kOfTable,
  kOfBias,
  kOfChanges
};

// Only targets reach the head: a slice of them is gathered, and their gradients are scattered back.
// The gradients are made while a slice's logits exist, so the derivative is this op again with more outputs.
class HeadLoss final : public Op {
 public:
  explicit HeadLoss(Head head) : head_(std::move(head)) {}
  std::string_view name() const override { return "head and loss"; }

  Cost cost(const TaskShape& task) const override {
    const auto logits = static_cast<double>(targets(task.extent) * head_.vocabulary);
    const int products = 1 + (head_.input_gradient ? 1 : 0) + (head_.weight_gradient ? 1 : 0);
    const auto summed = static_cast<double>(sums(task));
    return {.product_flops = 2.0 * products * logits * static_cast<double>(head_.hidden),
            .bytes = 3 * logits * static_cast<double>(size_of(head_.type)) +
                     summed * product_into_bytes(head_.gradient_type, head_.vocabulary, head_.hidden)};
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return Workspace::bytes_for(head_.type, slice(task.extent), padded_vocabulary()) +
           2 * Workspace::bytes_for(head_.type, slice(task.extent), head_.hidden) + summary_bytes(task.extent, 1) +
           summary_bytes(task.extent, head_.ranks) +
           (head_.bias_gradient ? partials_workspace(slice(task.extent), head_.vocabulary) : 0) +
           (sums(task) > 0 ? product_into_workspace(head_.gradient_type, head_.vocabulary, head_.hidden) : 0) +
           (head_.changes_gradient ? product_into_workspace(head_.gradient_type, head_.changed_rows, head_.hidden) : 0);
  }

  std::optional<Communication> communication() const override {
    return head_.ranks > 1 ? std::optional(Communication{Group::kTensor}) : std::nullopt;
  }

  void run(const Launch& launch) const override {
    Workspace workspace(launch.workspace);
    const Matrix buffer = workspace.take(head_.type, slice(launch.batch.extent), padded_vocabulary());
    const Matrix gathered = workspace.take(head_.type, buffer.rows, head_.hidden);
    const Matrix of_gathered = workspace.take(head_.type, buffer.rows, head_.hidden);
    const Matrix weight = launch[kTable];
    clear_results(launch);
    const int64_t targets = launch.batch.targets;
    const int64_t step = std::min(buffer.rows, even_slice(targets, buffer.rows));
    for (int64_t first = 0; first < targets; first += step) {
      const int64_t count = std::min(step, targets - first);
      const int32_t* tokens = launch.data<int32_t>(kTargets) + first;
      const Matrix x = gathered.row_range(0, count);
      const Matrix of_x = of_gathered.row_range(0, count);
      const Matrix logits = buffer.row_range(0, count).columns(0, weight.rows);
      launch.kernels.of<EmbeddingKernels>().embed(tokens, launch[kX], x);
      launch.kernels.of<ProductKernels>().multiply(
          {.a = x, .b = weight, .out = logits, .transpose_b = true, .bias = launch[kBias]});
      add_changes(launch, x, logits);
      loss(launch, {logits, launch.data<int32_t>(kLabels), head_.first_id, tokens, head_.cap}, workspace);
      if (head_.input_gradient) launch.kernels.of<ProductKernels>().multiply({.a = logits, .b = weight, .out = of_x});
      changes_backward(launch, x, logits, of_x, first, workspace);
      if (head_.input_gradient) launch.kernels.of<SlotKernels>().dispatch(of_x, {tokens, 1}, launch[kOfX]);
      if (head_.weight_gradient) {
        const GradientSink sink = launch.sink(kOfTable);
        product_into(launch.kernels, logits, x, {sink.values, sink.accumulate || first > 0, sink.key.with(first)},
                     workspace);
      }
      if (head_.bias_gradient) {
        const GradientSink sink = launch.sink(kOfBias);
        const Matrix partials = Workspace(workspace).take(DType::kFp32, partial_rows(count, logits.cols), logits.cols);
        launch.kernels.of<SumKernels>().partial_sums(logits, partials);
        launch.kernels.of<SumKernels>().sum_partials(partials,
                                                     {sink.values, sink.accumulate || first > 0, sink.key.with(first)});
      }
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    Head head = head_;
    head.input_gradient = backward.wants(node.inputs[kX]);
    head.weight_gradient = backward.wants(node.inputs[kTable]);
    head.bias_gradient = backward.wants(node.inputs[kBias]);
    head.changes_gradient = backward.wants(node.inputs[kChanges]);
    const ValueId x_gradient = backward.gradient_like(node.inputs[kX]);
    backward.add_node({std::make_shared<HeadLoss>(head),
                       node.inputs,
                       {node.outputs[0], x_gradient, backward.gradient_like(node.inputs[kTable]),
                        backward.gradient_like(node.inputs[kBias]), backward.gradient_like(node.inputs[kChanges])}});
    backward.give(node.inputs[kX], x_gradient);
  }

 private:
  // For the tokens that are no targets, for a micro-batch that has none, and for the changed rows of other ranks.
  void clear_results(const Launch& launch) const {
    for (size_t operand = kLosses; operand < launch.arguments.size(); ++operand) {
      const Argument& result = launch.arguments[operand];
      const bool has_gaps = launch.batch.targets == 0 || (operand == kOfChanges && head_.ranks > 1);
      if (result.matrix && (operand < kOfTable || (has_gaps && !result.updated)))
        launch.kernels.of<BasicKernels>().fill(result.matrix.data, result.matrix.bytes(), 0);
    }
  }

  void add_changes(const Launch& launch, Matrix x, Matrix logits) const {
    for (const TokenRun& run : head_.changed) {
      const Matrix out = run.columns_of(logits);
      launch.kernels.of<ProductKernels>().multiply(
          {.a = x, .b = run.rows_of(launch[kChanges]), .out = out, .transpose_b = true, .addend = out});
    }
  }

  void changes_backward(const Launch& launch, Matrix x, Matrix logits_gradient, Matrix of_x, int64_t first,
                        Workspace workspace) const {
    for (const TokenRun& run : head_.changed) {
      const Matrix columns = run.columns_of(logits_gradient);
      if (head_.input_gradient) {
        launch.kernels.of<ProductKernels>().multiply(
            {.a = columns, .b = run.rows_of(launch[kChanges]), .out = of_x, .addend = of_x});
      }
      if (head_.changes_gradient) {
        const GradientSink sink = launch.sink(kOfChanges);
        product_into(launch.kernels, columns, x,
                     {run.rows_of(sink.values), sink.accumulate || first > 0, sink.key.with(first).with(run.row)},
                     workspace);
      }
    }
  }

  // With a split vocabulary the ranks exchange two numbers a token, and never the logits.
  void loss(const Launch& launch, const LogitShare& share, Workspace workspace) const {
    const LossWeights weights{launch.batch.gradient_scale, launch.data<float>(kTokenWeights)};
    auto* losses = launch.data<float>(kLosses);
    if (head_.ranks == 1) return launch.kernels.of<LossKernels>().cross_entropy(share, weights, losses);
    const Matrix mine = workspace.take(DType::kFp32, share.logits.rows, 2);
    const Matrix all = workspace.take(DType::kFp32, head_.ranks * mine.rows, 2);
    launch.kernels.of<LossKernels>().summarize_logits(share, mine.row<LogitSummary>(0));
    launch.group(Group::kTensor).all_gather(mine.data, all.data, mine.bytes(), launch.cuda_stream);
    launch.kernels.of<LossKernels>().split_cross_entropy(share, all.row<LogitSummary>(0), head_.ranks, weights, losses);
  }

  int64_t summary_bytes(const Extent& extent, int ranks) const {
    return head_.ranks > 1 ? Workspace::bytes_for(DType::kFp32, ranks * slice(extent), 2) : 0;
  }

  // A slice's logits take about as much room as the head itself. No budget changes that, nor the order of the sums.
  int64_t slice(const Extent& extent) const {
    return std::min(extent.tokens, even_slice(extent.tokens, std::max<int64_t>(head_.hidden, 128)));
  }

  static int64_t even_slice(int64_t rows, int64_t most) {
    return round_up(ceil_div(rows, std::max<int64_t>(ceil_div(rows, most), 1)), 128);
  }

  static int64_t targets(const Extent& extent) {
    return std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(extent.tokens) * extent.mix.target_share));
  }

  // How often a term is added to a gradient that is already there.
  int64_t sums(const TaskShape& task) const {
    return head_.weight_gradient ? ceil_div(targets(task.extent), slice(task.extent)) - (task.accumulates ? 0 : 1) : 0;
  }

  int64_t padded_vocabulary() const { return round_up(head_.vocabulary, 64); }  // Aligned rows keep products fast.

  Head head_;
};

std::vector<TokenRun> runs_within(std::span<const int32_t> tokens, int32_t first_id, int64_t rows) {
  const auto begin = std::ranges::lower_bound(tokens, first_id);
  std::vector<TokenRun> runs = runs_of({begin, std::ranges::lower_bound(tokens, first_id + rows)});
  for (TokenRun& run : runs) {
    run.token -= first_id;
    run.row += static_cast<int32_t>(begin - tokens.begin());
  }
  return runs;
}

}  // namespace

void head_loss(Graph& graph, ValueId x, ValueId weight, ValueId bias) { head_loss(graph, x, weight, bias, {}); }

void head_loss(Graph& graph, ValueId x, ValueId weight, ValueId bias, const TokenRows& rows, float cap) {
  const Parameter& parameter = graph.parameter_of(weight);
  const bool split = product_sharding(graph.value(x).sharding, parameter.sharding) == Sharding::kColumns;
  const auto first_id = static_cast<int32_t>(parameter.tiles.front().row);
  const Head head{parameter.reserved_elements() / parameter.cols,
                  parameter.cols,
                  graph.type(),
                  graph.gradient_type(),
                  first_id,
                  split ? graph.mesh().size(Group::kTensor) : 1,
                  runs_within(rows.tokens, first_id, parameter.rows),
                  std::ssize(rows.tokens),
                  cap};
  graph.add_node({std::make_shared<HeadLoss>(head),
                  {x, weight, graph.input(Input::kLabels), bias, graph.input(Input::kWeights), rows.changes,
                   graph.input(Input::kTargets)},
                  {graph.losses()}});
}

}  // namespace spillway::ops
