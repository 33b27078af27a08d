#include <algorithm>
#include <utility>

#include "runtime/kernels/product.h"
#include "runtime/ops/fp8_products.h"
#include "runtime/ops/fp8_values.h"
#include "runtime/ops/fp8_weights.h"
#include "runtime/ops/weight_gradient.h"

namespace spillway::ops {
namespace {

using enum Fp8Format;

constexpr Fp8Rows kTokens;
constexpr size_t kFirstWeight = 2;

Cost product_cost(const TaskShape& task, int64_t rows, int64_t cols) {
  return {.product_flops = 2.0 * static_cast<double>(task.extent.tokens * rows) * static_cast<double>(cols),
          .bytes = 0.1 * static_cast<double>(task.operand_bytes),
          .in_fp8 = true};
}

// codes, addend, weights..., biases... -> out
class WeightProduct : public Op {
 public:
  WeightProduct(Fp8Weights weights, int64_t outputs, int64_t inputs)
      : weights_(std::move(weights)), outputs_(outputs), inputs_(inputs) {}

  Cost cost(const TaskShape& task) const override {
    Cost cost = product_cost(task, outputs_, inputs_);
    weights_.add_casting(cost, task.extent);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override { return weights_.workspace_bytes(task.extent); }

 protected:
  // Transposed pieces each add a stretch of the depth. Others make columns, with a product for each bias that they
  // meet.
  void multiply(const Launch& launch, Fp8Format format) const {
    auto& kernels = launch.kernels.of<ProductKernels>();
    const Fp8Matrix in = kTokens.straight(launch, 0, format);
    const size_t last = launch.arguments.size() - 1;
    size_t next_bias = kFirstWeight + weights_.size();
    Matrix bias;
    weights_.for_each_piece(launch, kFirstWeight, [&](const Fp8Matrix& weight, int64_t first) {
      const int64_t depth = weights_.transposes() ? first : 0;
      for (int64_t row = 0; row < weight.rows;) {
        if (bias.cols == 0 && next_bias < last) bias = launch[next_bias++];
        const int64_t width = bias.cols > 0 ? std::min(weight.rows - row, bias.cols) : weight.rows - row;
        const int64_t column = first - depth + row;
        kernels.multiply_fp8({.a = in.columns(depth, weight.cols),
                              .b = weight.row_range(row, width),
                              .out = launch[last].columns(column, width),
                              .addend = launch[depth == 0 ? 1 : last].columns(column, width),
                              .bias = bias.columns(0, width)});
        bias = bias.cols > width ? bias.columns(width, bias.cols - width) : Matrix{};
        row += width;
      }
    });
  }

  Fp8Weights weights_;
  int64_t outputs_, inputs_;
};

class InputGradient final : public WeightProduct {
 public:
  using WeightProduct::WeightProduct;
  std::string_view name() const override { return "fp8 linear input gradient"; }
  void run(const Launch& launch) const override { multiply(launch, kE5m2); }
};

// The transposes of out_gradient and of x -> weight gradient
class WeightGradient final : public Op {
 public:
  WeightGradient(int64_t column, const Parameter& weight, bool transposed, DType type)
      : column_(column), rows_(weight.rows), cols_(weight.cols), transposed_(transposed), type_(type) {}
  std::string_view name() const override { return "fp8 linear weight gradient"; }

  Cost cost(const TaskShape& task) const override {
    Cost cost = product_cost(task, rows_, cols_);
    if (task.accumulates) cost.bytes += product_into_bytes(type_, rows_, cols_);
    return cost;
  }

  int64_t workspace_bytes(const TaskShape& task) const override {
    return task.accumulates ? product_into_workspace(type_, rows_, cols_) : 0;
  }

  void run(const Launch& launch) const override {
    const Fp8Matrix out_gradient = kTokens.transposed(launch, 0, kE5m2);
    const Fp8Matrix x = kTokens.transposed(launch, 1, kE4m3);
    product_into(launch.kernels, transposed_ ? x : out_gradient.row_range(column_, rows_),
                 transposed_ ? out_gradient : x, launch.sink(2), Workspace(launch.workspace));
  }

 private:
  int64_t column_, rows_, cols_;
  bool transposed_;
  DType type_;
};

class Fp8Linear final : public WeightProduct {
 public:
  // The node reads only the codes of x. Its gradient goes to x itself, as if the cast changed nothing.
  Fp8Linear(Fp8Weights weights, int64_t outputs, int64_t inputs, ValueId x, ValueId x_transposed)
      : WeightProduct(std::move(weights), outputs, inputs), x_(x), x_transposed_(x_transposed) {}
  std::string_view name() const override { return "fp8 linear"; }
  void run(const Launch& launch) const override { multiply(launch, kE4m3); }

  void backward(Backward& backward, const Node& node) const override {
    const Graph& graph = backward.graph();
    const ValueId out_gradient = backward.take(node.outputs[0]);
    const auto weights = std::span(node.inputs).subspan(kFirstWeight, weights_.size());
    add_bias_gradients(backward, std::span(node.inputs).subspan(kFirstWeight + weights.size()), out_gradient);
    int64_t column = 0;
    for (const ValueId weight : weights) {
      const Parameter& parameter = graph.parameter_of(weight);
      if (backward.wants(weight)) {
        backward.add_node(
            {std::make_shared<WeightGradient>(column, parameter, weights_.transposes(), graph.gradient_type()),
             {cast_to_fp8(backward, out_gradient).transposed, x_transposed_},
             {backward.gradient_like(weight)}});
      }
      column += parameter.rows;
    }
    if (backward.wants(x_)) {
      std::vector<ValueId> inputs = {cast_to_fp8(backward, out_gradient).straight, backward.take(x_)};
      inputs.insert(inputs.end(), weights.begin(), weights.end());
      const ValueId x_gradient = backward.gradient_like(x_);
      backward.add_node(
          {std::make_shared<InputGradient>(weights_.other_way(), outputs_, inputs_), inputs, {x_gradient}});
      backward.give(x_, x_gradient);
    }
    backward.give(node.inputs[1], out_gradient);
  }

 private:
  ValueId x_, x_transposed_;
};

}  // namespace

bool is_fp8_linear(const Op& op) { return dynamic_cast<const Fp8Linear*>(&op) != nullptr; }

ValueId add_fp8_linear(Graph& graph, ValueId x, const Linear& linear, ValueId out) {
  const Fp8Values codes = cast_to_fp8(graph, x);
  std::vector<ValueId> inputs = {codes.straight, linear.residual};
  inputs.insert(inputs.end(), linear.weights.begin(), linear.weights.end());
  inputs.insert(inputs.end(), linear.biases.begin(), linear.biases.end());
  const Fp8Weights weights(StoredWeights(graph, linear.weights, 256), linear.transposed);
  graph.add_node({std::make_shared<Fp8Linear>(weights, graph.value(out).cols, graph.value(x).cols, x, codes.transposed),
                  inputs,
                  {out},
                  linear.dropped_at});
  return out;
}

}  // namespace spillway::ops
