#include "runtime/graph/autodiff.h"
#include "runtime/kernels/dropout.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/lora.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// This rank's share of the input. The dropped copy lives only in the workspace, and is made again where it is needed.
struct DroppedInput {
  DType type = DType::kFp32;
  int64_t cols = 0;
  int64_t first_column = 0;
  int token_share = 0;  // Which run of the tokens it is, under sequence parallelism.

  int64_t bytes(const TaskShape& task) const { return Workspace::bytes_for(type, task.extent.tokens, cols); }

  Cost cost(const TaskShape& task, size_t masks, int64_t ranks, int passes) const {
    return {.product_flops = 2 * static_cast<double>(task.extent.tokens * cols * ranks),
            .bytes = static_cast<double>(masks) * static_cast<double>(passes * bytes(task))};
  }

  void drop(const Launch& launch, const DropoutSite& site, Matrix x, Matrix addend, Matrix out) const {
    Dropout dropout = site.in(launch.batch, token_share * x.rows);
    dropout.first_column = first_column;
    launch.kernels.of<DropoutKernels>().dropout(x, dropout, addend, out);
  }
};

// down_gradient, x -> the gradient of one A
class DroppedWeightGradient final : public Op {
 public:
  DroppedWeightGradient(DroppedInput input, DropoutSite site, int64_t column, int64_t rank, DType gradient_type)
      : input_(input), site_(site), column_(column), rank_(rank), gradient_type_(gradient_type) {}
  std::string_view name() const override { return "lora dropout weight gradient"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return input_.cost(task, 1, rank_, 3); }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return input_.bytes(task) + (task.accumulates ? product_into_workspace(gradient_type_, rank_, input_.cols) : 0);
  }

  void run(const Launch& launch) const override {
    Workspace workspace(launch.workspace);
    const Matrix dropped = workspace.take(input_.type, launch[1].rows, input_.cols);
    input_.drop(launch, site_, launch[1], {}, dropped);
    product_into(launch.kernels, launch[0].columns(column_, rank_), dropped, launch.sink(2), workspace);
  }

 private:
  DroppedInput input_;
  DropoutSite site_;
  int64_t column_, rank_;
  DType gradient_type_;
};

// down_gradient, addend, each A... -> x_gradient
class DroppedInputGradient final : public Op {
 public:
  DroppedInputGradient(DroppedInput input, std::vector<DropoutSite> sites, int64_t ranks)
      : input_(input), sites_(std::move(sites)), ranks_(ranks) {}
  std::string_view name() const override { return "lora dropout input gradient"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return input_.cost(task, sites_.size(), ranks_, 4); }
  int64_t workspace_bytes(const TaskShape& task) const override { return input_.bytes(task); }

  void run(const Launch& launch) const override {
    const Matrix out = launch[2 + sites_.size()];
    const Matrix term = Workspace(launch.workspace).take(input_.type, out.rows, input_.cols);
    int64_t column = 0;
    for (size_t i = 0; i < sites_.size(); ++i) {
      const Matrix weight = launch[2 + i];
      launch.kernels.of<ProductKernels>().multiply(
          {.a = launch[0].columns(column, weight.rows), .b = weight, .out = term});
      input_.drop(launch, sites_[i], term, i == 0 ? launch[1] : out, out);
      column += weight.rows;
    }
  }

 private:
  DroppedInput input_;
  std::vector<DropoutSite> sites_;
  int64_t ranks_;
};

// x, each A... -> down
class DroppedDown final : public Op {
 public:
  DroppedDown(DroppedInput input, std::vector<DropoutSite> sites, int64_t ranks)
      : input_(input), sites_(std::move(sites)), ranks_(ranks) {}
  std::string_view name() const override { return "lora dropout"; }
  bool tokenwise() const override { return true; }
  Cost cost(const TaskShape& task) const override { return input_.cost(task, sites_.size(), ranks_, 3); }
  int64_t workspace_bytes(const TaskShape& task) const override { return input_.bytes(task); }

  void run(const Launch& launch) const override {
    const Matrix out = launch[1 + sites_.size()];
    const Matrix dropped = Workspace(launch.workspace).take(input_.type, out.rows, input_.cols);
    int64_t column = 0;
    for (size_t i = 0; i < sites_.size(); ++i) {
      const Matrix weight = launch[1 + i];
      input_.drop(launch, sites_[i], launch[0], {}, dropped);
      launch.kernels.of<ProductKernels>().multiply(
          {.a = dropped, .b = weight, .out = out.columns(column, weight.rows), .transpose_b = true});
      column += weight.rows;
    }
  }

  void backward(Backward& backward, const Node& node) const override {
    const Graph& graph = backward.graph();
    const ValueId x = node.inputs[0];
    const ValueId down_gradient = backward.take(node.outputs[0]);
    int64_t column = 0;
    for (size_t i = 0; i < sites_.size(); ++i) {
      const int64_t rank = graph.parameter_of(node.inputs[1 + i]).rows;
      if (const ValueId gradient = backward.gradient_like(node.inputs[1 + i]); gradient != kNoValue) {
        backward.add_node(
            {std::make_shared<DroppedWeightGradient>(input_, sites_[i], column, rank, graph.gradient_type()),
             {down_gradient, x},
             {gradient}});
      }
      column += rank;
    }
    if (!backward.wants(x)) return;
    std::vector<ValueId> inputs = {down_gradient, backward.take(x)};
    inputs.insert(inputs.end(), node.inputs.begin() + 1, node.inputs.end());
    const ValueId gradient = backward.gradient_like(x);
    backward.add_node({std::make_shared<DroppedInputGradient>(input_, sites_, ranks_), inputs, {gradient}});
    backward.give(x, gradient);
  }

 private:
  DroppedInput input_;
  std::vector<DropoutSite> sites_;
  int64_t ranks_;  // Of all the A's together.
};

}  // namespace

ValueId down_after_dropout(Graph& graph, ValueId x, const std::vector<ValueId>& downs, std::vector<DropoutSite> sites) {
  const Sharding sharding = graph.value(x).sharding;
  const int64_t cols = graph.value(x).cols;
  const int rank = graph.mesh().coordinate(Group::kTensor);
  const DroppedInput input{graph.type(), cols, sharding == Sharding::kColumns ? rank * cols : 0,
                           sharding == Sharding::kRows ? rank : 0};
  std::vector<ValueId> inputs = {x};
  int64_t ranks = 0;
  for (const ValueId down : downs) {
    ranks += graph.parameter_of(down).rows;
    inputs.push_back(down);
  }
  const ValueId out = graph.activation("lora_A", ranks, product_sharding(sharding, graph.value(downs.at(0)).sharding));
  graph.add_node({std::make_shared<DroppedDown>(input, std::move(sites), ranks), inputs, {out}});
  return out;
}

}  // namespace spillway::ops
