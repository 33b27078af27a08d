#include <algorithm>
#include <utility>

#include "runtime/base/error.h"
#include "runtime/graph/autodiff.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/fp8_products.h"
#include "runtime/ops/linear_form.h"
#include "runtime/ops/ops.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

// A product hides most of its memory traffic. The rest is what makes small ones slower.
constexpr double kExposedTraffic = 0.1;

// It hides no more than it has time for, which for an adapter's is little.
constexpr double kBytesAFlop = 1.0 / 256;

Cost product_cost(const TaskShape& task, int64_t rows, int64_t cols) {
  const double flops = 2.0 * static_cast<double>(task.extent.tokens * rows) * static_cast<double>(cols);
  const auto bytes = static_cast<double>(task.operand_bytes);
  return {.product_flops = flops, .bytes = std::max(kExposedTraffic * bytes, bytes - kBytesAFlop * flops)};
}

// A product whose arguments from the third on are its weights.
class WeightProduct : public Op {
 public:
  WeightProduct(StoredWeights weights, int64_t rows, int64_t cols, bool transposed)
      : weights_(std::move(weights)), rows_(rows), cols_(cols), transposed_(transposed) {}

  Cost cost(const TaskShape& task) const override {
    Cost cost = product_cost(task, rows_, cols_);
    weights_.add_decoding(cost, task.extent, kExposedTraffic);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override { return weights_.workspace_bytes(task.extent); }

  const StoredWeights* untransposed_weights() const { return transposed_ ? nullptr : &weights_; }

 protected:
  static constexpr size_t kFirstWeight = 2;
  StoredWeights weights_;
  int64_t rows_, cols_;
  bool transposed_;
};

// out_gradient, addend, weights... -> x_gradient
class InputGradient final : public WeightProduct {
 public:
  using WeightProduct::WeightProduct;
  std::string_view name() const override { return "linear input gradient"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    const Matrix out = launch.arguments.back().matrix;
    weights_.for_each_piece(launch, kFirstWeight, Workspace(launch.workspace), [&](const StoredWeights::Piece& piece) {
      const Matrix weight = piece.matrix;
      const int64_t column = piece.first_row;
      launch.kernels.of<ProductKernels>().multiply(
          {.a = transposed_ ? launch[0] : launch[0].columns(column, weight.rows),
           .b = weight,
           .out = out,
           .transpose_b = transposed_,
           .addend = column == 0 ? launch[1] : out});
    });
  }
};

// out_gradient, x -> weight gradient. For a transposed weight the two change places.
class WeightGradient final : public Op {
 public:
  WeightGradient(int64_t column, const Parameter& weight, DType type)
      : column_(column), rows_(weight.rows), cols_(weight.cols), type_(type) {}
  std::string_view name() const override { return "linear weight gradient"; }
  bool tokenwise() const override { return true; }

  Cost cost(const TaskShape& task) const override {
    Cost cost = product_cost(task, rows_, cols_);
    if (task.accumulates) cost.bytes += product_into_bytes(type_, rows_, cols_);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return task.accumulates ? product_into_workspace(type_, rows_, cols_) : 0;
  }

  void run(const Launch& launch) const override {
    product_into(launch.kernels, launch[0].columns(column_, rows_), launch[1], launch.sink(2),
                 Workspace(launch.workspace));
  }

 private:
  int64_t column_, rows_, cols_;
  DType type_;
};

// x, bias -> out
class AddBias final : public Op {
 public:
  std::string_view name() const override { return "bias"; }
  bool tokenwise() const override { return true; }

  void run(const Launch& launch) const override {
    launch.kernels.of<BasicKernels>().add(
        launch[0], {launch[1].data, launch[1].type, launch[0].rows, launch[0].cols, 0}, launch[2]);
  }

  void backward(Backward& backward, const Node& node) const override {
    const ValueId out_gradient = backward.take(node.outputs[0]);
    add_bias_gradients(backward, std::span(node.inputs).subspan(1), out_gradient);
    backward.give(node.inputs[0], out_gradient);
  }
};

// x, residual, weights..., biases... -> out
class LinearOp final : public WeightProduct {
 public:
  LinearOp(StoredWeights weights, int64_t rows, int64_t cols, bool transposed, std::string why_not_fp8)
      : WeightProduct(std::move(weights), rows, cols, transposed), why_not_fp8_(std::move(why_not_fp8)) {}
  std::string_view name() const override { return "linear"; }
  bool tokenwise() const override { return true; }
  std::string slow_path() const override { return why_not_fp8_; }

  // One product for each run of columns that lies within one piece of the weights and one bias.
  void run(const Launch& launch) const override {
    const size_t last = launch.arguments.size() - 1;
    if (transposed_) {
      launch.kernels.of<ProductKernels>().multiply({.a = launch[0],
                                                    .b = launch[kFirstWeight],
                                                    .out = launch[last],
                                                    .addend = launch[1],
                                                    .bias = first_bias_ < last ? launch[first_bias_] : Matrix{}});
      return;
    }
    size_t next_bias = first_bias_;
    Matrix bias;
    weights_.for_each_piece(launch, kFirstWeight, Workspace(launch.workspace), [&](const StoredWeights::Piece& piece) {
      Matrix weight = piece.matrix;
      int64_t column = piece.first_row;
      while (weight.rows > 0) {
        if (bias.cols == 0 && next_bias < last) bias = launch[next_bias++];
        const int64_t width = bias ? std::min(weight.rows, bias.cols) : weight.rows;
        launch.kernels.of<ProductKernels>().multiply({.a = launch[0],
                                                      .b = weight.row_range(0, width),
                                                      .out = launch[last].columns(column, width),
                                                      .transpose_b = true,
                                                      .addend = launch[1].columns(column, width),
                                                      .bias = bias.columns(0, width)});
        weight = weight.row_range(width, weight.rows - width);
        if (bias) bias = bias.columns(width, bias.cols - width);
        column += width;
      }
    });
  }

  // Weight gradients come first: they free x, and can start for the host sooner.
  void backward(Backward& backward, const Node& node) const override {
    const Graph& graph = backward.graph();
    const ValueId x = node.inputs[0];
    const ValueId out_gradient = backward.take(node.outputs[0]);
    int64_t column = 0;
    for (size_t i = kFirstWeight; i < first_bias_; ++i) {
      const Parameter& parameter = graph.parameter_of(node.inputs[i]);
      if (const ValueId gradient = backward.gradient_like(node.inputs[i]); gradient != kNoValue) {
        backward.add_node({std::make_shared<WeightGradient>(column, parameter, graph.gradient_type()),
                           {transposed_ ? x : out_gradient, transposed_ ? out_gradient : x},
                           {gradient}});
      }
      column += parameter.rows;
    }
    add_bias_gradients(backward, std::span(node.inputs).subspan(first_bias_), out_gradient);
    if (backward.wants(x)) {
      std::vector<ValueId> inputs = {out_gradient, backward.take(x)};
      for (size_t i = kFirstWeight; i < first_bias_; ++i) inputs.push_back(node.inputs[i]);
      const ValueId x_gradient = backward.gradient_like(x);
      backward.add_node({std::make_shared<InputGradient>(weights_, rows_, cols_, transposed_), inputs, {x_gradient}});
      backward.give(x, x_gradient);
    }
    backward.give(node.inputs[1], out_gradient);
  }

 private:
  size_t first_bias_ = kFirstWeight + weights_.size();
  std::string why_not_fp8_;  // If that was asked for.
};

}  // namespace

// One that has a slow path to report stays.
const StoredWeights* weights_of(const Op& op) {
  const auto* product = dynamic_cast<const WeightProduct*>(&op);
  return product != nullptr && op.slow_path().empty() ? product->untransposed_weights() : nullptr;
}

ValueId add_bias(Graph& graph, ValueId x, ValueId bias) {
  const ValueId out = graph.activation("biased", graph.value(x).cols, graph.value(x).sharding);
  graph.add_node({std::make_shared<AddBias>(), {x, bias}, {out}});
  return out;
}

ValueId linear(Graph& graph, ValueId x, const Linear& linear) {
  const int64_t cols = graph.value(x).cols;
  std::vector<ValueId> inputs = {x, linear.residual};
  int64_t rows = 0;
  for (const ValueId weight : linear.weights) {
    const Parameter& parameter = graph.parameter_of(weight);
    if (const int64_t takes = linear.transposed ? parameter.rows : parameter.cols; takes != cols) {
      fail("{} is {} wide, but its input is {}", graph.value(weight).name, takes, cols);
    }
    if (linear.transposed && !parameter.encoding.is_plain())
      fail("{} is transposed, and so cannot be decoded", linear.name);
    rows += linear.transposed ? parameter.cols : parameter.rows;
    inputs.push_back(weight);
  }
  int64_t bias_width = 0;
  for (const ValueId bias : linear.biases) {
    bias_width += graph.value(bias).cols;
    inputs.push_back(bias);
  }
  if ((bias_width != 0 && bias_width != rows) ||
      (linear.residual != kNoValue && graph.value(linear.residual).cols != rows)) {
    fail("the bias or the residual of {} is not {} wide", linear.name, rows);
  }
  const Sharding stored = graph.value(linear.weights.at(0)).sharding;
  const Sharding sharding = product_sharding(graph.value(x).sharding, linear.transposed ? transposed(stored) : stored);
  const ValueId out = graph.activation(linear.name, rows, sharding);
  const bool wants_fp8 = linear.allows_fp8 && graph.fp8_products();
  const std::string hindrance = wants_fp8 ? why_not_fp8(graph, linear) : "";
  if (wants_fp8 && hindrance.empty()) return add_fp8_linear(graph, x, linear, out);
  graph.add_node(
      {std::make_shared<LinearOp>(StoredWeights(graph, linear.weights, 256), rows, cols, linear.transposed, hindrance),
       inputs,
       {out},
       linear.dropped_at});
  return out;
}

}  // namespace spillway::ops
